"""Causal attention for chunks of several tokens, on the tensor cores."""

import triton
import triton.language as tl

from llmctl.runtime.kernels.common import (
    await_inputs,
    gate_heads,
    narrow,
    softmax_of_sinks,
    tiles_out_of_sight,
)


@triton.jit
def _attend(q, k, v, visible, score_scale, acc, peak, total):
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * score_scale)
    weights = tl.exp2(scores * score_scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return acc, new_peak, total * decay + tl.sum(weights, axis=1)


@triton.jit
def prefill_attention_kernel(
    out, qkv, cache, positions, blocks, spans, trees, score_scale, out_scale, gate_gain, sink_logits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    QUERY: tl.constexpr, CACHED_KEYS: tl.constexpr, PIECES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program for each span and KV head. Its rows are the span's tokens times that head's queries.

    Keys from earlier steps come from the KV cache. The chunk's own come from `qkv`, with no widening.
    Where tiles are too small for a span, `PIECES` programs each take some of its tokens.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    STRIDE: tl.constexpr = HEADS * QUERY + 2 * KV_HEADS * HEAD_DIM
    span, kv_head = spans + tl.program_id(0) // (PIECES * KV_HEADS) * 4, tl.program_id(0) % KV_HEADS
    first, count, chunk, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    if PIECES > 1:
        skip = tl.program_id(0) // KV_HEADS % PIECES * (ROWS // GROUP)
        first, count = first + skip, tl.minimum(count - skip, ROWS // GROUP)
        if skip > 0 and count <= 0:
            return
    cached = tl.where(count > 0, tl.load(positions + chunk), 0)  # A graph's padding spans are empty.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    tokens, heads = (first + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    inside = (rows[:, None] < count * GROUP) & (dims < HEAD_DIM)
    before = first - chunk
    places = (before + rows // GROUP)[:, None]  # Counted from the chunk's start.
    if WINDOW:
        row_positions = tl.load(positions + tokens, rows < count * GROUP, other=0)[:, None]
    if trees is not None:
        fork = tl.load(trees + 2 * tokens, rows < count * GROUP, other=0)[:, None]
        branch = tl.load(trees + 2 * tokens + 1, rows < count * GROUP, other=0)[:, None]
    await_inputs(CHAINED)

    queries = qkv + (tokens * STRIDE + heads * QUERY)[:, None] + dims
    q = tl.load(queries, inside, other=0.0)
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sink_logits is not None:
        peak, total = softmax_of_sinks(sink_logits + heads, rows < count * GROUP)
    acc = tl.zeros([ROWS, DIMS], tl.float32)

    keys = tl.arange(0, CACHED_KEYS)
    tiles = tl.cdiv(cached, CACHED_KEYS)
    if WINDOW:
        gap, skipped = tiles_out_of_sight(cached + 1 - WINDOW, SINKS, CACHED_KEYS)
        tiles -= skipped
    for tile in range(0, tiles):
        start = (tl.where(tile < gap, tile, tile + skipped) if WINDOW else tile) * CACHED_KEYS
        block = tl.load(blocks + table + start // PAGE).to(tl.int64)
        page = cache + ((block * KV_HEADS + kv_head) * 2 * PAGE + start % PAGE) * HEAD_DIM
        entries = page + keys[:, None] * HEAD_DIM + dims
        present = (start + keys[:, None] < cached) & (dims < HEAD_DIM)
        k = tl.load(entries, present, other=0.0).to(q.dtype)
        v = tl.load(entries + PAGE * HEAD_DIM, present, other=0.0).to(q.dtype)
        visible = start + keys[None, :] < cached
        if WINDOW:
            visible &= (row_positions - (start + keys[None, :]) < WINDOW) | (start + keys[None, :] < SINKS)
        acc, peak, total = _attend(q, k, v, visible, score_scale, acc, peak, total)

    keys = tl.arange(0, KEYS)
    own = qkv + chunk.to(tl.int64) * STRIDE + (HEADS * QUERY // HEAD_DIM + kv_head) * HEAD_DIM
    offsets = keys[:, None] * STRIDE + dims
    gap, skipped = 0, 0  # The masked loop leaves out `skipped` tiles, from the one numbered `gap`.
    if trees is None and WINDOW:
        gap, skipped = tiles_out_of_sight(before + 1 - WINDOW, SINKS - cached, KEYS)
    if trees is None and not WINDOW:  # Every row sees every key before the span: these tiles need no mask.
        skipped = before // KEYS
        for start in range(0, skipped * KEYS, KEYS):
            entries = own + start * STRIDE + offsets
            k = tl.load(entries, dims < HEAD_DIM, other=0.0)
            v = tl.load(entries + KV_HEADS * HEAD_DIM, dims < HEAD_DIM, other=0.0)
            acc, peak, total = _attend(q, k, v, None, score_scale, acc, peak, total)
    for tile in range(0, tl.cdiv(before + count, KEYS) - skipped):
        start = tl.where(tile < gap, tile, tile + skipped) * KEYS
        entries = own + start * STRIDE + offsets
        present = (start + keys[:, None] < before + count) & (dims < HEAD_DIM)
        k = tl.load(entries, present, other=0.0)
        v = tl.load(entries + KV_HEADS * HEAD_DIM, present, other=0.0)
        order = start + keys[None, :]
        causal = order <= places
        if trees is not None:
            causal &= (order < fork) | (order >= branch)
        if WINDOW:
            key_positions = tl.load(positions + chunk + order, order < before + count, other=0)
            causal &= (row_positions - key_positions < WINDOW) | (key_positions < SINKS)
        acc, peak, total = _attend(q, k, v, causal, score_scale, acc, peak, total)

    result = gate_heads(acc * (out_scale / total)[:, None], queries, inside, gate_gain, HEAD_DIM)
    result = narrow(result, out.dtype.element_ty)
    tl.store(out + ((tokens * HEADS + heads) * HEAD_DIM)[:, None] + dims, result, inside)
