"""RoPE and the write to the KV cache in one pass."""

import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, narrow


@triton.jit
def _rotated(
    x, inside, gain, cos, sin, norm, eps, half, lows, apart, HEAD_DIM: tl.constexpr, NORM_ROW: tl.constexpr
):
    """The two halves of each head, after its norm and rotation."""
    low = tl.load(x, inside, other=0.0).to(tl.float32) * gain
    high = tl.load(x + apart, inside, other=0.0).to(tl.float32) * gain
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        weight = norm + NORM_ROW * HEAD_DIM + lows
        low *= factor * tl.load(weight, half < HEAD_DIM // 2, other=0.0)
        high *= factor * tl.load(weight + apart, half < HEAD_DIM // 2, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _keep(value, entry, packed, inside, in_chunk):
    """Store a value. A chunk's rows also keep it, as rounded, where prefill attention reads it fastest."""
    value = narrow(value, entry.dtype.element_ty)
    tl.store(entry, value, inside)
    tl.store(packed, value.to(tl.float32).to(packed.dtype.element_ty), inside & in_chunk)


@triton.jit(do_not_specialize=["num_decodes"])
def rope_cache_kernel(
    qkv, qk, cache, rope, positions, slots, qk_norm, num_decodes,
    q_gain, k_gain, v_factor, inverse_k_scale, eps, v_eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    QUERY: tl.constexpr, ROTATED: tl.constexpr, Q_TILE: tl.constexpr, KV_TILE: tl.constexpr,
    DIMS: tl.constexpr, CHUNKS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program a token. Queries are rotated in place.

    With `qk`, that is the input, its keys also serve as the values, and `qkv` is only written.
    Without `CHUNKS`, a chunk's rows stay as they are, and only reach the KV cache.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    TURNED: tl.constexpr = ROTATED // 2
    PARTS: tl.constexpr = QUERY // HEAD_DIM
    token = tl.program_id(0)
    half = tl.arange(0, DIMS // 2)[None, :]
    lows, apart = half, HALF  # A head is handled in pairs of values: where each starts, and its distance.
    if ROTATED < HEAD_DIM:  # The values that RoPE leaves alone pair up among themselves, with an angle of 0.
        lows = tl.where(half < TURNED, half, half + TURNED)
        apart = tl.where(half < TURNED, TURNED, HALF - TURNED)
    # The step's description is uploaded before its first kernel, so reading it need not wait.
    angles = rope + tl.load(positions + token) * ROTATED + half
    cos = tl.load(angles, half < TURNED, other=1.0 if ROTATED < HEAD_DIM else 0.0)
    sin = tl.load(angles + TURNED, half < TURNED, other=0.0)
    slot = tl.load(slots + token).to(tl.int64)
    row = qkv + token.to(tl.int64) * (PARTS * HEADS + 2 * KV_HEADS) * HEAD_DIM + lows
    heads, kv_heads = tl.arange(0, Q_TILE)[:, None], tl.arange(0, KV_TILE)[:, None]
    q, k = row + heads * QUERY, row + (PARTS * HEADS + kv_heads) * HEAD_DIM
    v = k + KV_HEADS * HEAD_DIM
    in_q, in_kv = (heads < HEADS) & (half < HALF), (kv_heads < KV_HEADS) & (half < HALF)
    q_from, k_from, v_from = q, k, v
    if qk is not None:
        source = qk + token.to(tl.int64) * (PARTS * HEADS + KV_HEADS) * HEAD_DIM + lows
        q_from, k_from = source + heads * QUERY, source + (PARTS * HEADS + kv_heads) * HEAD_DIM
        v_from = k_from
    if not CHUNKS:
        in_q &= token < num_decodes
    await_inputs(CHAINED)

    v_low, v_high = tl.load(v_from, in_kv).to(tl.float32), tl.load(v_from + apart, in_kv).to(tl.float32)
    if v_eps is not None:
        squares = tl.where(in_kv, v_low * v_low + v_high * v_high, 0.0)
        v_factor *= tl.rsqrt(tl.sum(squares, axis=1) / HEAD_DIM + v_eps)[:, None]
    q_low, q_high = _rotated(q_from, in_q, q_gain, cos, sin, qk_norm, eps, half, lows, apart, HEAD_DIM, 0)
    k_low, k_high = _rotated(k_from, in_kv, k_gain, cos, sin, qk_norm, eps, half, lows, apart, HEAD_DIM, 1)
    tl.debug_barrier()  # With few heads, several threads hold each element: all read before any writes.
    tl.store(q, q_low, in_q)
    tl.store(q + apart, q_high, in_q)
    entry = cache + ((slot // PAGE * KV_HEADS + kv_heads) * 2 * PAGE + slot % PAGE) * HEAD_DIM + lows
    in_chunk = token >= num_decodes if CHUNKS else False
    _keep(k_low * inverse_k_scale, entry, k, in_kv, in_chunk)
    _keep(k_high * inverse_k_scale, entry + apart, k + apart, in_kv, in_chunk)
    _keep(v_low * v_factor, entry + PAGE * HEAD_DIM, v, in_kv, in_chunk)
    _keep(v_high * v_factor, entry + PAGE * HEAD_DIM + apart, v + apart, in_kv, in_chunk)
