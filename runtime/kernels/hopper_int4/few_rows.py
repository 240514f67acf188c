"""The kernel for up to 8 rows, whose time goes into reading the weights.

With Ampere's products a tile can have as few as 16 columns, so a narrow GEMM fills the GPU without a split.
A ring of weights is filled while the kernel before runs. The input goes to shared memory once, whole.

No weight is widened. A masked code is a subnormal number, a tiny multiple of itself, which the tensor cores
multiply as it is. A group's scale and zero are then applied to its sums.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llmctl.runtime.kernels.hopper_int4.tiles import (
    SLICE,
    corner,
    load_weights,
    read_codes,
    read_groups,
    store_sums,
    work_of,
)
from llmctl.runtime.kernels.read_ahead import read_ahead
from llmctl.runtime.kernels.rings import barriers, buffers, next_slot

MASK = gl.constexpr("{.reg .b32 code; shr.u32 code, $1, $3; and.b32 $0, code, $2;}")
"""From two words ($1), a mask for each ($2) and a shift ($3) to a pair of codes."""


@gluon.jit
def _stage_input(source, first, staged, C):
    """Also sums each span, for its zero. Beyond the input's ends it repeats values that have no effect."""
    x, smoothing, count, depth = source
    LINES: gl.constexpr = C.SLICES * C.ROWS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 1, 32], [C.SLICES, C.TEAMS, 1], [2, 1, 0])
    slices = gl.arange(0, C.SLICES, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    rows = gl.arange(0, C.ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    within = gl.arange(0, SLICE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    columns, factors, steps = (), (), ()
    for step in gl.static_range(C.STEPS):
        own = gl.minimum(first // SLICE + step * C.SLICES + slices, depth // SLICE - 1)
        columns += (own * SLICE + within,)
        if C.SMOOTHED:
            factors += (gl.load(smoothing + columns[step]),)
    gdc_wait()
    for step in gl.static_range(C.STEPS):  # All at once, since each store below follows a barrier.
        steps += (gl.load(x + gl.minimum(rows, count - 1) * depth + columns[step]),)
    for step in gl.static_range(C.STEPS):
        values = steps[step] * factors[step] if C.SMOOTHED else steps[step]
        staged[0].index(step).store((values * C.BOOST).reshape([LINES, SLICE]))
        spans = values.to(gl.float32).reshape([LINES, 2, SLICE // 2])
        staged[1].index(step).store(gl.sum(spans, 2) * (1 / C.GAIN))
    tl.debug_barrier()  # Or the compiler would put one in every step.


@gluon.jit
def _read_run(inputs, RUN: gl.constexpr, SUMS: gl.constexpr, C):
    like = gl.zeros([C.SLICES, 32, C.ROWS], inputs.dtype, gl.DotOperandLayout(1, SUMS, 8))
    stored = like.permute([0, 2, 1]).reshape([C.SLICES * C.ROWS, 32])
    values = inputs.slice(32 * RUN, 32, 1).load(stored.type.layout).reshape([C.SLICES, C.ROWS, 32])
    return gl.convert_layout(values.permute([0, 2, 1]), like.type.layout, assert_trivial=True)


@gluon.jit
def _read_totals(totals, SUMS: gl.constexpr, C):
    LAYOUT: gl.constexpr = gl.SliceLayout(1, SUMS)
    like = gl.zeros([C.SLICES, C.ROWS], gl.float32, LAYOUT)
    stored = gl.join(like, like).reshape(totals.shape)
    first, second = gl.split(totals.load(stored.type.layout).reshape([C.SLICES, C.ROWS, 2]))
    return gl.convert_layout(first, LAYOUT, assert_trivial=True), gl.convert_layout(
        second, LAYOUT, assert_trivial=True
    )


@gluon.jit
def _masked(codes, RUN: gl.constexpr, like):
    """The codes of an odd run stay in their byte's upper half, and so are 16 times as large."""
    mask = gl.full(codes.shape, 15 << RUN % 2 * 4, gl.int16, codes.type.layout)
    shift = gl.full(codes.shape, RUN // 2 * 8, gl.int32, codes.type.layout)
    return gl.inline_asm_elementwise(MASK, "=r,r,r,r,r", [codes, mask, shift], like.dtype, True, 2)


@gluon.jit
def _add_step(acc, words, scales, inputs, totals, C):
    SUMS: gl.constexpr = acc.type.layout
    operand = gl.zeros([C.SLICES, C.COLUMNS, 32], gl.int16, gl.DotOperandLayout(0, SUMS, 8))
    groups = read_groups(scales, gl.zeros([C.SLICES, C.COLUMNS], gl.int32, gl.SliceLayout(2, SUMS)))
    sums_of_inputs = _read_totals(totals, SUMS, C)
    for span in gl.static_range(2):
        codes = read_codes(words, span, operand)
        even, odd = gl.zeros(acc.shape, gl.float32, SUMS), gl.zeros(acc.shape, gl.float32, SUMS)
        for run in gl.static_range(0, 4, 2):
            even = mma_v2(_masked(codes, run, inputs), _read_run(inputs, 4 * span + run, SUMS, C), even)
            odd = mma_v2(_masked(codes, run + 1, inputs), _read_run(inputs, 4 * span + run + 1, SUMS, C), odd)
        scale = groups[span].to(gl.int16).to(inputs.dtype, bitcast=True).to(gl.float32)
        zero = (groups[span] >> 16).to(gl.int16).to(inputs.dtype, bitcast=True).to(gl.float32)
        acc += scale[:, :, None] * (even + odd * 0.0625 - zero[:, :, None] * sums_of_inputs[span][:, None, :])
    return acc


@gluon.jit
def _sum_slices(acc, C):
    """One pass through shared memory gives a thread all slices of its sums."""
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [C.SLICES, 1, 1, 1], [1, 1, 8, 4], [1, gl.num_warps() // 2, 1, 2], [2, 3, 1, 0]
    )
    bands = gl.convert_layout(acc.reshape([C.SLICES, C.COLUMNS // 16, 16, C.ROWS]), LAYOUT)
    return gl.sum(bands, 0).reshape([C.COLUMNS, C.ROWS])


@gluon.jit
def _count_steps(work, C):
    """Those of a tile, and all of this program's."""
    tiles, depths, _ = work
    steps = gl.cdiv(depths[1] - depths[0], C.SLICES * SLICE)
    return steps, steps * gl.cdiv(tiles[1] - tiles[0], tiles[2])


@gluon.jit
def _multiply(target, source, ring, staged, work, release, C):
    words, scales, filled, emptied = ring
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [C.SLICES, C.TEAMS, 1], [1, 16, 8])
    steps, steps_left = _count_steps(work, C)
    tiles, slot, phase = work[0], 0, 0
    _stage_input(source, work[1][0], staged, C)
    for tile in range(tiles[0], tiles[1], tiles[2]):
        acc = gl.zeros([C.SLICES, C.COLUMNS, C.ROWS], gl.float32, SUMS)
        for step in range(steps):
            steps_left -= 1
            if steps_left <= release:
                gdc_launch_dependents()
            mbarrier.wait(filled.index(slot), phase)
            inputs, totals = staged[0].index(step), staged[1].index(step)
            acc = _add_step(acc, words.index(slot), scales.index(slot), inputs, totals, C)
            fence_async_shared()  # Or TMA may overwrite codes whose loads still queue.
            mbarrier.arrive(emptied.index(slot))
            slot, phase = next_slot(slot, phase, C.STAGES)
        store_sums(target, _sum_slices(acc, C), corner(tile, work, C)[0], 0, C)


@gluon.jit
def _load(weight, groups, ring, work, following, ahead, C):
    load_weights(weight, groups, ring, work, gl.constexpr(1), C)
    last = _count_steps(work, C)[1] - 1
    mbarrier.wait(ring[2].index(last % C.STAGES), last // C.STAGES % 2)
    read_ahead(following, ahead)


@gluon.jit(do_not_specialize=["count", "share", "release", "ahead"])
def few_rows_gemm_kernel(
    out, x, smoothing, weight, groups, bias, count, width, depth, share, release, following, ahead, C
):
    """Warps take a slice each, or several share its columns. A program has a `share` of the depth."""
    LINES: gl.constexpr = C.SLICES * C.ROWS
    ring = buffers(weight, C.STAGES), buffers(groups, C.STAGES), barriers(C.STAGES, 1), barriers(C.STAGES, 1)
    swizzled: gl.constexpr = gl.SwizzledSharedLayout(32, 1, min(C.ROWS, 2), [1, 0])
    inputs = gl.allocate_shared_memory(x.dtype.element_ty, [C.STEPS, LINES, SLICE], swizzled)
    totals = gl.allocate_shared_memory(
        gl.float32, [C.STEPS, LINES, 2], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    fence_async_shared()
    work, target = work_of(count, width, depth, share, C), (out, bias, count, width)
    gl.warp_specialize(
        [
            (_multiply, (target, (x, smoothing, count, depth), ring, (inputs, totals), work, release, C)),
            (_load, (weight, groups, ring, work, following, ahead, C)),
        ],
        [1],
        [24],
    )
