"""The kernel for many rows, whose time goes into the products.

One warp fetches weights, from before the input exists, and another fetches the input. Two warpgroups multiply
half of the columns each. They widen a run in registers while the tensor cores multiply the runs before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llmctl.runtime.kernels.async_loads import tma_load
from llmctl.runtime.kernels.hopper_int4.tiles import (
    SLICE,
    corner,
    load_weights,
    read_codes,
    read_groups,
    store_sums,
    work_of,
)
from llmctl.runtime.kernels.rings import barriers, buffers, next_slot

PENDING = gl.constexpr(2)
"""So many runs' products may be under way while the next run is widened."""


@gluon.jit
def _load_inputs(x, ring, work, release, C):
    spans, filled, emptied = ring
    tiles, depths, _ = work
    slot, phase = 0, 1
    gdc_wait()
    for tile in range(tiles[0], tiles[1], tiles[2]):
        _output, row = corner(tile, work, C)
        for at in range(depths[0], depths[1], SLICE // 2):
            mbarrier.wait(emptied.index(slot), phase)
            mbarrier.expect(filled.index(slot), x.block_type.nbytes)
            tma_load(x, [row, at], filled.index(slot), spans.index(slot))
            slot, phase = next_slot(slot, phase, C.INPUT_STAGES)
    if release >= 0:
        gdc_launch_dependents()


@gluon.jit
def _widen(codes, groups, RUN: gl.constexpr, like, C):
    shift = gl.full(codes.shape, 4 * RUN, gl.int32, codes.type.layout)
    return gl.inline_asm_elementwise(C.WIDEN, "=r,r,r,r,r,r", [codes, groups, shift], like.dtype, True, 2)


@gluon.jit
def _multiply(target, weights, inputs, work, TEAM: gl.constexpr, C):
    """Its stores need no wait of their own, since they follow the input's arrival."""
    words, scales, w_filled, w_emptied = weights
    spans, x_filled, x_emptied = inputs
    tiles, depths, _ = work
    LANES: gl.constexpr = C.COLUMNS // C.TEAMS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.ROWS, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    operand, by_row = (
        gl.zeros([LANES, 32], gl.int16, LEFT),
        gl.zeros([LANES], gl.int32, gl.SliceLayout(1, LEFT)),
    )
    w_slot, w_phase, x_slot, x_phase = 0, 0, 0, 0
    for tile in range(tiles[0], tiles[1], tiles[2]):
        sums = gl.zeros([LANES, C.ROWS], gl.float32, SUMS)
        for _at in range(depths[0], depths[1], SLICE):
            mbarrier.wait(w_filled.index(w_slot), w_phase)
            packed = words.index(w_slot * C.TEAMS + TEAM)
            groups = read_groups(scales.index(w_slot * C.TEAMS + TEAM), by_row)
            codes, first_slot = (read_codes(packed, 0, operand), read_codes(packed, 1, operand)), x_slot
            for span in gl.static_range(2):
                mbarrier.wait(x_filled.index(x_slot), x_phase)
                for run in gl.static_range(4):
                    left = _widen(codes[span], groups[span][:, None], run, spans, C)
                    right = spans.index(x_slot).slice(32 * run, 32, 1).permute([1, 0])
                    acc = warpgroup_mma(left, right, sums, is_async=True)
                    # The assembler runs products one by one unless all have ended when the loop turns.
                    sums = warpgroup_mma_wait(0 if span == 1 and run == 3 else PENDING, [acc])
                    if span == 1 and run == PENDING - 1:  # The first span is summed, and all codes were read.
                        mbarrier.arrive(x_emptied.index(first_slot))
                        mbarrier.arrive(w_emptied.index(w_slot))
                if span == 1:
                    mbarrier.arrive(x_emptied.index(x_slot))
                x_slot, x_phase = next_slot(x_slot, x_phase, C.INPUT_STAGES)
            w_slot, w_phase = next_slot(w_slot, w_phase, C.STAGES)
        output, row = corner(tile, work, C)
        store_sums(target, sums, output + TEAM * (LANES // C.PARTS), row, C)


@gluon.jit(do_not_specialize=["count", "share", "release"])
def many_rows_gemm_kernel(out, x, weight, groups, bias, count, width, depth, share, release, C):
    """A program has a `share` of the depth."""
    gl.static_assert(C.TEAMS == 2)
    words, scales = buffers(weight, C.STAGES * C.TEAMS), buffers(groups, C.STAGES * C.TEAMS)
    weights = words, scales, barriers(C.STAGES, 1), barriers(C.STAGES, C.TEAMS)
    inputs = buffers(x, C.INPUT_STAGES), barriers(C.INPUT_STAGES, 1), barriers(C.INPUT_STAGES, C.TEAMS)
    fence_async_shared()
    work, target = work_of(count, width, depth, share, C), (out, bias, count, width)
    gl.warp_specialize(
        [
            (_multiply, (target, weights, inputs, work, gl.constexpr(0), C)),
            (_multiply, (target, weights, inputs, work, gl.constexpr(1), C)),
            (load_weights, (weight, groups, weights, work, gl.constexpr(C.TEAMS), C)),
            (_load_inputs, (x, inputs, work, release, C)),
        ],
        [4, 1, 1],
        [C.REGISTERS, 32, 32],
    )
