"""Attention for sequences with one new token: a single read of the KV cache, at memory speed."""

import triton
import triton.language as tl

from llmctl.runtime.kernels.common import (
    await_inputs,
    gate_heads,
    narrow,
    online_softmax,
    softmax_of_sinks,
    tiles_out_of_sight,
)


@triton.jit
def _unpack(pairs):
    """The even and odd FP8 values in 16-bit words, as float16."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 sorted;
        .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120;
        mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even;
        cvt.rn.f16x2.e4m3x2 $1, odd;
        }""",
        "=r,=r,r", [pairs], dtype=(tl.float16, tl.float16), is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["splits"])
def decode_attention_kernel(
    out, qkv, cache, positions, blocks, tables, partials, splits, score_scale, out_scale, gate_gain,
    sink_logits, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    QUERY: tl.constexpr, PAIRS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program for each sequence, KV head and split of the context. Its rows are that head's queries."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    sequence, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    length = tl.load(positions + sequence) + 1
    table = blocks + tl.load(tables + sequence)
    tiles = tl.cdiv(length, KEYS)
    if WINDOW:
        gap, skipped = tiles_out_of_sight(length - WINDOW, SINKS, KEYS)
        tiles -= skipped
    share = tl.cdiv(tiles, splits)
    first = split * share
    rows, dims, keys = tl.arange(0, ROWS), tl.arange(0, DIMS), tl.arange(0, KEYS)
    heads = kv_head * GROUP + rows
    in_head = dims[None, :] < HEAD_DIM
    inside = (rows[:, None] < GROUP) & in_head
    await_inputs(CHAINED)

    PARTS: tl.constexpr = QUERY // HEAD_DIM
    q_at = (sequence * (PARTS * HEADS + 2 * KV_HEADS) + PARTS * heads[:, None]) * HEAD_DIM + dims[None, :]
    q = tl.load(qkv + q_at, inside, other=0.0)
    if cache.dtype.element_ty == tl.float8e4nv:
        q = q.to(tl.float16)  # FP8 widens to float16 in one instruction, to bfloat16 in several.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sink_logits is not None:
        peak, total = softmax_of_sinks(sink_logits + heads, (rows < GROUP) & (split == 0))
    acc = tl.zeros([ROWS, DIMS], tl.float32)
    even = tl.zeros([ROWS, DIMS // 2], tl.float32)
    odd = tl.zeros([ROWS, DIMS // 2], tl.float32)
    entries = keys[:, None] * HEAD_DIM + dims[None, :]
    for tile in range(first, tl.minimum(first + share, tiles)):
        start = (tl.where(tile < gap, tile, tile + skipped) if WINDOW else tile) * KEYS
        block = tl.load(table + start // PAGE).to(tl.int64)
        page = cache + ((block * KV_HEADS + kv_head) * 2 * PAGE + start % PAGE) * HEAD_DIM
        visible = start + keys < length
        if WINDOW:
            visible &= (start + keys >= length - WINDOW) | (start + keys < SINKS)
        k = tl.load(page + entries, visible[:, None] & in_head, other=0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * score_scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        weights, decay, peak, total = online_softmax(scores, peak, total)
        weights = weights.to(q.dtype)
        if PAIRS:
            # Shared memory transposes 16-bit words but not bytes, so values travel in pairs.
            words = (page + PAGE * HEAD_DIM).to(tl.pointer_type(tl.int16))
            words = tl.multiple_of(words, 16)
            at = keys[:, None] * (HEAD_DIM // 2) + tl.arange(0, DIMS // 2)[None, :]
            v_even, v_odd = _unpack(tl.load(words + at, visible[:, None], other=0))
            even = tl.dot(weights, v_even, even * decay[:, None])
            odd = tl.dot(weights, v_odd, odd * decay[:, None])
        else:
            v = tl.load(page + PAGE * HEAD_DIM + entries, visible[:, None] & in_head, other=0.0)
            acc = tl.dot(weights, v.to(q.dtype), acc * decay[:, None], input_precision="ieee")
    if PAIRS:
        acc = tl.interleave(even, odd)

    head_ids = sequence * HEADS + heads
    if splits == 1:
        result = gate_heads(acc * (out_scale / total)[:, None], qkv + q_at, inside, gate_gain, HEAD_DIM)
        result = narrow(result, out.dtype.element_ty)
        tl.store(out + head_ids[:, None] * HEAD_DIM + dims[None, :], result, inside)
    else:
        partial = partials + (head_ids * splits + split) * (DIMS + 4)
        tl.store(partial[:, None] + dims[None, :], acc, rows[:, None] < GROUP)
        tl.store(partial + DIMS, peak, rows < GROUP)
        tl.store(partial + DIMS + 1, total, rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_attention_kernel(
    out, qkv, partials, splits, out_scale, gate_gain, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, MAX_SPLITS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program for each sequence and head: joins the softmaxes of the splits."""
    parts, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, DIMS)
    partial = partials + (tl.program_id(0) * splits + parts) * (DIMS + 4)
    await_inputs(CHAINED)
    acc = tl.load(partial[:, None] + dims[None, :], parts[:, None] < splits, other=0.0)
    peak = tl.load(partial + DIMS, parts < splits, other=-1e30)
    total = tl.load(partial + DIMS + 1, parts < splits, other=0.0)
    decay = tl.exp2(peak - tl.max(peak))
    result = tl.sum(acc * decay[:, None], axis=0) * (out_scale / tl.sum(total * decay))
    if gate_gain is not None:
        query = qkv + (tl.program_id(0) + tl.program_id(0) // HEADS * KV_HEADS) * 2 * HEAD_DIM + dims
        result = gate_heads(result, query, dims < HEAD_DIM, gate_gain, HEAD_DIM)
    tl.store(out + tl.program_id(0) * HEAD_DIM + dims, narrow(result, out.dtype.element_ty), dims < HEAD_DIM)
