"""The loop over cached keys. Each warp takes a tile at a time, and keeps a softmax of its own.

A `context` is a table, the position that attends, the end of the keys to read, and the window's gap.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents

from llmctl.runtime.kernels.async_loads import async_load
from llmctl.runtime.kernels.hopper_decode.operands import (
    ROWS,
    as_keys,
    as_queries,
    as_values,
    in_order,
    product_layout,
    read_words,
)
from llmctl.runtime.kernels.hopper_decode.shares import is_visible
from llmctl.runtime.kernels.hopper_prefill.tasks import LIFT, first_key


@gluon.constexpr_function
def _copy_layout(warps, words):
    across = min(8, words // 4)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // across, across], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _starts(tile, context, layout: gl.constexpr, C):
    """The first keys of the tiles that the warps take from this one on."""
    return first_key(
        tile + gl.arange(0, C.WARPS, gl.SliceLayout(1, gl.SliceLayout(2, layout))), context[3], C
    )


@gluon.jit
def _seen(tile, context, layout: gl.constexpr, LANE: gl.constexpr, C):
    """Without the bits that its `LANE` sets, a thread's keys are constants, and take no registers."""
    keys = gl.arange(0, C.KEYS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    starts, keys = _starts(tile, context, layout, C)[:, None] + (keys & LANE), keys & ~LANE
    seen = keys < context[2] - starts
    if C.WINDOW:
        seen &= is_visible(starts + keys, context[1], C)
    return seen[:, :, None]


@gluon.jit
def _look_up(tile, context, C):
    starts = _starts(tile, context, _copy_layout(C.WARPS, C.DIMS // C.PACKED), C)
    return gl.load(context[0] + starts // C.PAGE, starts < context[2], other=0)


@gluon.jit
def _copy(buffers, head, blocks, tile, context, C):
    WORDS: gl.constexpr = C.DIMS // C.PACKED
    layout: gl.constexpr = _copy_layout(C.WARPS, WORDS)
    starts = _starts(tile, context, layout, C)
    tiles = head + (blocks.to(gl.int64) * (C.KV_HEADS * 2 * C.PAGE) + (starts & (C.PAGE - 1))) * WORDS
    keys = gl.arange(0, C.KEYS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    words = gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :]
    entries = (tiles[:, None] + keys * WORDS)[:, :, None] + words[:, None, :]
    seen = _seen(tile, context, layout, 3, C)
    async_load(buffers[0], entries, seen)
    async_load(buffers[1], entries + C.PAGE * WORDS, seen)
    async_copy.commit_group()


@gluon.jit
def start_copies(head, start, context, C):
    """Returns the buffers that the first keys and values go to, and the blocks of the tiles after those."""
    WORDS: gl.constexpr = C.DIMS // C.PACKED
    shape: gl.constexpr = [C.WARPS, C.KEYS, WORDS]
    for_keys: gl.constexpr = gl.SwizzledSharedLayout(16, 1, min(2, WORDS // 16), [2, 1, 0])
    for_values: gl.constexpr = gl.SwizzledSharedLayout(4, 1, min(8, WORDS // 4), [2, 1, 0])
    keys = gl.allocate_shared_memory(gl.int32, shape, for_keys)
    values = gl.allocate_shared_memory(gl.int32, shape, for_values)
    blocks, following = _look_up(start, context, C), _look_up(start + C.WARPS, context, C)
    _copy((keys, values), head, blocks, start, context, C)
    return (keys, values), following


@gluon.jit
def attend_tiles(q, buffers, blocks, head, start, end, context, score_scale, C):
    """Each warp's peaks, totals and weighted values. The buffers are refilled once they are in registers."""
    layout: gl.constexpr = product_layout(C.WARPS)
    q = as_queries(q, C)
    peak = gl.full([C.WARPS, ROWS], -1e30, gl.float32, gl.SliceLayout(1, layout))
    total = gl.zeros([C.WARPS, C.KEYS, ROWS], gl.float32, layout)
    acc = gl.zeros([C.WARPS, C.DIMS, ROWS], gl.float32, layout)
    for tile in range(start, end, C.WARPS):
        if tile + 2 * C.WARPS >= end:  # The next GEMM's weights then queue behind the last keys.
            gdc_launch_dependents()
        later = _look_up(tile + 2 * C.WARPS, context, C)
        async_copy.wait_group(0)
        k, v = read_words(buffers[0], buffers[1], C)
        if tile + C.WARPS < end:  # Without the branch, the assembler moves the copies behind the arithmetic.
            _copy(buffers, head, blocks, tile + C.WARPS, context, C)
        blocks = later
        scores = mma_v2(as_keys(k, q.dtype, C), q, gl.zeros([C.WARPS, C.KEYS, ROWS], gl.float32, layout))
        scores = gl.where(_seen(tile, context, layout, 7, C), scores * score_scale, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, axis=1) - LIFT)
        weights, decay = gl.exp2(scores - new_peak[:, None, :]), gl.exp2(peak - new_peak)[:, None, :]
        peak, total = new_peak, total * decay + weights
        weights = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(1, layout, 2))
        acc = mma_v2(as_values(v, q.dtype, C), weights, acc * decay)
    async_copy.wait_group(0)
    for plane in gl.static_range(2):  # A program with no tiles has only now seen its copies end.
        buffers[plane]._keep_alive()
    return peak, gl.sum(total, axis=1), in_order(acc, C)
