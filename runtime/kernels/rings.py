"""Rings of buffers in shared memory, which TMA fills and barriers guard. They are written in Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def buffers(source, COUNT: gl.constexpr):
    """For so many blocks of a tensor descriptor."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(each.index(index), count=ARRIVALS)
    return each


@gluon.jit
def next_slot(slot, phase, STAGES: gl.constexpr):
    return gl.where(slot == STAGES - 1, 0, slot + 1), gl.where(slot == STAGES - 1, 1 - phase, phase)
