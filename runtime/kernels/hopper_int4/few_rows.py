"""The kernel for up to 8 rows, whose time goes into reading and widening the weights.

With Ampere's products a tile can have as few as 16 columns, so a narrow GEMM fills the GPU without a split.
Shared memory holds only weights, and is filled while the kernel before runs. The input goes to registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llmctl.runtime.kernels.hopper_int4.tiles import (
    SLICE,
    barriers,
    buffers,
    corner,
    load_weights,
    next_slot,
    read_codes,
    read_groups,
    store_sums,
    widen,
    work_of,
)
from llmctl.runtime.kernels.int4 import prefetch


@gluon.jit
def _load_step(x, count, depth, at, SUMS: gl.constexpr, C):
    """Each run's `[slices, 16, rows]` pairs of inputs, as words, which stay whole from step to step.

    Beyond the input's ends it repeats values. Those meet weights of 0, or give sums that are not stored.
    """
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 4)
    slices = gl.arange(0, C.SLICES, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    pairs = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    rows = gl.arange(0, C.ROWS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    starts = gl.minimum(rows, count - 1) * (depth // SLICE) + gl.minimum(
        at // SLICE + slices, depth // SLICE - 1
    )
    places, runs = x.to(gl.pointer_type(gl.int32)) + (starts * (SLICE // 2) + pairs), ()
    for run in gl.static_range(8):
        runs += (gl.load(places + 16 * run),)  # type: ignore[assignment]
    return runs


@gluon.jit
def _operand(pairs, x, SUMS: gl.constexpr, C):
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).permute([0, 1, 3, 2])
    values = halves.reshape([C.SLICES, 32, C.ROWS]).to(x.dtype.element_ty, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(1, SUMS, 8), assert_trivial=True)


@gluon.jit
def _sum_slices(acc, C):
    """One pass through shared memory gives a thread all slices of its sums."""
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [C.SLICES, 1, 1, 1], [1, 1, 8, 4], [1, gl.num_warps() // 2, 1, 2], [2, 3, 1, 0]
    )
    bands = gl.convert_layout(acc.reshape([C.SLICES, C.COLUMNS // 16, 16, C.ROWS]), LAYOUT)
    return gl.sum(bands, 0).reshape([C.COLUMNS, C.ROWS])


@gluon.jit
def _multiply(target, source, ring, work, release, C):
    x, smoothing, count, depth = source
    words, scales, filled, emptied = ring
    tiles, first, last = work[0], work[1][0], work[1][1]
    STEP: gl.constexpr = C.SLICES * SLICE
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [C.SLICES, C.TEAMS, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 8)
    operand = gl.zeros([C.SLICES, C.COLUMNS, 32], gl.int16, LEFT)
    by_row = gl.zeros([C.SLICES, C.COLUMNS], gl.int32, gl.SliceLayout(2, LEFT))
    steps_left = gl.cdiv(tiles[1] - tiles[0], tiles[2]) * gl.cdiv(last - first, STEP)
    if C.SMOOTHED:
        lines = gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        prefetch(smoothing + gl.minimum(first + 64 * lines, last - 1))
    gdc_wait()
    inputs, slot, phase = _load_step(x, count, depth, first, SUMS, C), 0, 0
    for tile in range(tiles[0], tiles[1], tiles[2]):
        acc = gl.zeros([C.SLICES, C.COLUMNS, C.ROWS], gl.float32, SUMS)
        for at in range(first, last, STEP):
            steps_left -= 1
            if steps_left <= release:
                gdc_launch_dependents()
            if C.SMOOTHED:
                factors = _load_step(smoothing, 1, depth, at, SUMS, C)
            coming = _load_step(x, count, depth, gl.where(at + STEP < last, at + STEP, first), SUMS, C)
            mbarrier.wait(filled.index(slot), phase)
            groups = read_groups(scales.index(slot), by_row)
            for span in gl.static_range(2):
                codes = read_codes(words.index(slot), span, operand)
                for run in gl.static_range(4):
                    right = _operand(inputs[4 * span + run], x, SUMS, C)
                    if C.SMOOTHED:
                        right *= _operand(factors[4 * span + run], x, SUMS, C)
                    acc = mma_v2(widen(codes, groups[span][:, :, None], run, right, C), right, acc)
            fence_async_shared()  # Or TMA may overwrite codes whose loads still queue.
            mbarrier.arrive(emptied.index(slot))
            inputs = coming
            slot, phase = next_slot(slot, phase, C.STAGES)
        store_sums(target, _sum_slices(acc, C), corner(tile, work, C)[0], 0, C)


@gluon.jit(do_not_specialize=["count", "share", "release"])
def few_rows_gemm_kernel(out, x, smoothing, weight, groups, bias, count, width, depth, share, release, C):
    """Warps take a slice each, or several share its columns. A program has a `share` of the depth."""
    ring = buffers(weight, C.STAGES), buffers(groups, C.STAGES), barriers(C.STAGES, 1), barriers(C.STAGES, 1)
    fence_async_shared()
    work = work_of(count, width, depth, share, C)
    gl.warp_specialize(
        [
            (_multiply, ((out, bias, count, width), (x, smoothing, count, depth), ring, work, release, C)),
            (load_weights, (weight, groups, ring, work, gl.constexpr(1), C)),
        ],
        [1],
        [24],
    )
