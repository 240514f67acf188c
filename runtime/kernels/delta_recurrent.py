"""The gated delta net one token at a time, for decodes and short chunks. The state stays in registers."""

import triton
import triton.language as tl

from llmctl.runtime.kernels import delta_args
from llmctl.runtime.kernels.common import await_inputs, narrow

L2_EPS = tl.constexpr(delta_args.L2_EPS)
SHORT_CHUNK = tl.constexpr(16)
"""Chunks of up to so many rows go token by token. Longer ones go to the tensor cores."""


@triton.jit
def silu(x):
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # One instruction, where a division takes several.
    return x * root * root


@triton.jit
def load_gates(gates, decay_weight, head, inside, b_gain, a_gain, HEADS: tl.constexpr):
    """`beta`, and the logarithm of the decay, for the rows that `gates` points to. Both are 0 outside."""
    beta = tl.sigmoid(tl.load(gates + head, inside, other=0.0).to(tl.float32) * b_gain)
    a = tl.load(gates + HEADS + head, inside, other=0.0).to(tl.float32) * a_gain
    a += tl.load(decay_weight + HEADS + head)
    small = tl.exp(-tl.abs(a))
    # log(1 + small) would round away the slow decays, which are the ones that a long context depends on.
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    log_decay = -tl.load(decay_weight + head) * (tl.maximum(a, 0.0) + log1p)
    return tl.where(inside, beta, 0.0), tl.where(inside, log_decay, 0.0)


@triton.jit
def convolved(
    x, ring, offsets, position, conv_weight, channels, inside, gain,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """The activated convolution at `offsets` from a chunk's first row, which is at `x` and has `position`.

    Earlier rows are in the ring. `inside` masks `channels`.
    """
    total = 0.0
    for tap in tl.static_range(TAPS):
        earlier = offsets + (tap + 1 - TAPS)
        in_ring = ring + (position + earlier + TAPS) % TAPS * CHANNELS
        inputs = tl.where(earlier >= 0, x + tl.cast(earlier, tl.int64) * STRIDE, in_ring)
        values = tl.load(inputs + channels, (position + earlier >= 0) & inside, other=0.0)
        total += values.to(tl.float32) * tl.load(conv_weight + tap * CHANNELS + channels, inside, other=0.0)
    return silu(total * gain)


@triton.jit
def _advance(
    state, out, x, gates, ring, conv_weight, decay_weight, norm_weight, first, offset, position, head,
    qkv_gain, b_gain, a_gain, z_gain, eps, inverse_scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
):  # fmt: skip
    """Writes one head's output for the row `first + offset`, and returns the state after it."""
    KEYS: tl.constexpr = state.shape[0]
    VALUES: tl.constexpr = state.shape[1]
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    row, values = first + offset, tl.arange(0, VALUES)
    source = x + first * STRIDE
    # Q and K are one tensor, which is large enough that Triton does not load it again in the state's layout.
    which, keys = tl.arange(0, 2)[:, None], tl.arange(0, KEYS)[None, :]
    qk_at = (which * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + keys
    v_at = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    z = tl.load(x + row * STRIDE + CHANNELS + head * VALUE_DIM + values, values < VALUE_DIM, other=0.0)
    norm = tl.load(norm_weight + values, values < VALUE_DIM, other=0.0)
    beta, log_decay = load_gates(gates + row * 2 * HEADS, decay_weight, head, True, b_gain, a_gain, HEADS)
    qk = convolved(
        source, ring, offset, position, conv_weight, qk_at, keys < KEY_DIM, qkv_gain, STRIDE, CHANNELS, TAPS
    )
    v = convolved(
        source,
        ring,
        offset,
        position,
        conv_weight,
        v_at,
        values < VALUE_DIM,
        qkv_gain,
        STRIDE,
        CHANNELS,
        TAPS,
    )
    qk *= tl.rsqrt((tl.sum(qk * qk, axis=1)[:, None] + L2_EPS) * tl.where(which == 0, KEY_DIM, 1))
    q, k = tl.split(qk.T)

    state *= tl.exp(log_decay)
    correction = (v - tl.sum(state * k[:, None], axis=0)) * beta
    state += k[:, None] * correction[None, :]
    mixed = tl.sum(state * q[:, None], axis=0)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed, axis=0) / VALUE_DIM + eps) * inverse_scale
    result = narrow(mixed * norm * silu(z.to(tl.float32) * z_gain), out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * VALUE_DIM + values, result, values < VALUE_DIM)
    return state


@triton.jit
def _state_entries(
    states, index, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
):
    keys, values = tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)[None, :]
    entries = states + index * (KEY_DIM * VALUE_DIM) + (keys * VALUE_DIM + values)
    return entries, (keys < KEY_DIM) & (values < VALUE_DIM)


@triton.jit
def delta_decode_kernel(
    out, x, gates, rings, states, decodes, conv_weight, decay_weight, norm_weight, positions,
    qkv_gain, b_gain, a_gain, z_gain, eps, inverse_scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program for each value head and decode."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, position = tl.load(decodes + row).to(tl.int64), tl.load(positions + row)
    entries, inside = _state_entries(states, slot * HEADS + head, KEY_DIM, VALUE_DIM, KEYS, VALUES)
    # The state was last written a step ago, so it can be on its way while the projection still runs.
    state = tl.load(entries, inside & (position > 0), other=0.0)
    ring = rings + slot * TAPS * CHANNELS
    await_inputs(CHAINED)

    SHARE: tl.constexpr = (CHANNELS + HEADS - 1) // HEADS  # Each head copies a share of the row to the ring.
    share = tl.arange(0, triton.next_power_of_2(SHARE))
    channels = head * SHARE + share
    copied = (share < SHARE) & (channels < CHANNELS)
    newest = tl.load(x + row * (CHANNELS + HEADS * VALUE_DIM) + channels, copied)
    state = _advance(
        state, out, x, gates, ring, conv_weight, decay_weight, norm_weight, row, 0, position, head,
        qkv_gain, b_gain, a_gain, z_gain, eps, inverse_scale, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS,
    )  # fmt: skip
    tl.store(entries, state, inside)
    tl.store(ring + position % TAPS * CHANNELS + channels, newest, copied)


@triton.jit(do_not_specialize=["num_chunks"])
def delta_short_kernel(
    out, x, gates, rings, states, chunks, conv_weight, decay_weight, norm_weight, positions, num_chunks,
    qkv_gain, b_gain, a_gain, z_gain, eps, inverse_scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Each program takes one value head of several chunks. `delta_finish_kernel` writes their rings."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(0)
    await_inputs(CHAINED)
    for index in range(tl.program_id(1), num_chunks, tl.num_programs(1)):
        chunk = chunks + 4 * index
        first, count, keep = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2)
        slot = tl.load(chunk + 3).to(tl.int64)
        if (count > 0) & (count <= SHORT_CHUNK):
            position, ring = tl.load(positions + first), rings + slot * TAPS * CHANNELS
            entries, inside = _state_entries(states, slot * HEADS + head, KEY_DIM, VALUE_DIM, KEYS, VALUES)
            state = tl.load(entries, inside & (position > 0), other=0.0)
            for offset in range(0, count):
                state = _advance(
                    state, out, x, gates, ring, conv_weight, decay_weight, norm_weight, first, offset,
                    position, head, qkv_gain, b_gain, a_gain, z_gain, eps, inverse_scale,
                    KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS,
                )  # fmt: skip
                if offset + 1 == keep:
                    tl.store(entries, state, inside)
