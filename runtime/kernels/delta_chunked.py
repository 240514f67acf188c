"""The gated delta net for prompts: tiles of rows on the tensor cores.

Within a tile, let `G` be the running sum of the log decays, `D[i, j] = exp(G[i] - G[j])`, and `S` the state
before it. Each row's correction depends on those of the rows above, which makes a triangular system:

    solver = (I + beta * strictly_lower(D * K K^T))^-1 diag(beta)
    U      = solver (V - exp(G) * K S)                             the corrections
    O      = exp(G) * Q S + lower(D * Q K^T) U                     the outputs
    S'     = exp(G[-1]) * S + K^T (exp(G[-1] - G) * U)             the next state

The convolution and solve kernels compute all that does not involve `S`, for all tiles at once.
`delta_scan_kernel` then walks through each chunk's tiles. A chunk's drafts start a tile of their own, so the
state to store is always one between two tiles.
"""

import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs
from llmctl.runtime.kernels.delta_recurrent import L2_EPS, SHORT_CHUNK, convolved, load_gates

TABLE_ROWS = tl.constexpr(128)
"""How many chunks a program looks through at once."""


@triton.jit
def gemm(a, b, acc=None):
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["num_chunks"])
def delta_list_kernel(listing, chunks, positions, num_chunks, TILE: tl.constexpr, CHAINED: tl.constexpr):
    """Lists the tiles of all long chunks, one in each program. `Scratch.listing` describes the result."""
    tile, index, before, total, long_before, long_total = tl.program_id(0), 0, 0, 0, 0, 0
    for block in range(0, num_chunks, TABLE_ROWS):
        at = block + tl.arange(0, TABLE_ROWS)
        counts = tl.load(chunks + 4 * at + 1, at < num_chunks, other=0)
        keeps = tl.load(chunks + 4 * at + 2, at < num_chunks, other=0)
        tiles = tl.where(counts > SHORT_CHUNK, tl.cdiv(keeps, TILE) + tl.cdiv(counts - keeps, TILE), 0)
        passed = total + tl.cumsum(tiles, 0) <= tile
        index += tl.sum(passed.to(tl.int32), axis=0)
        before += tl.sum(tl.where(passed, tiles, 0), axis=0)
        total += tl.sum(tiles, axis=0)
        long_before += tl.sum((passed & (tiles > 0)).to(tl.int32), axis=0)
        long_total += tl.sum((tiles > 0).to(tl.int32), axis=0)
    await_inputs(CHAINED)
    if tile == 0:
        tl.store(listing, total)
        tl.store(listing + 1, long_total)
    if tile < total:
        chunk, entry = chunks + 4 * index, listing + 2 + 6 * tile
        first, count, keep = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
        drafted = tile - before - tl.cdiv(keep, TILE)
        start = tl.where(drafted < 0, (tile - before) * TILE, keep + drafted * TILE)
        tl.store(entry, first)
        tl.store(entry + 1, start)
        tl.store(entry + 2, tl.minimum(tl.where(drafted < 0, keep, count) - start, TILE))
        tl.store(entry + 3, tl.load(chunk + 3))
        tl.store(entry + 4, tl.load(positions + first))
        tl.store(listing + 2 + 6 * long_before + 5, index, tile == before)


@triton.jit
def _invert(lower, TILE: tl.constexpr, dtype: tl.constexpr):
    """`(I + lower)^-1`, ignoring the diagonal of `lower`, by doubling the size of inverted diagonal blocks.

    This is forward substitution in blocks, so no intermediate is much larger than the result, whose entries
    are at most 1. That suits float16, which has 3 more bits than bfloat16.
    """
    apart = tl.arange(0, TILE)[:, None] ^ tl.arange(0, TILE)[None, :]  # Its top bit is where they part.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in tl.static_range(1, 6):
        if (1 << level) < TILE:
            blocks = inverse.to(dtype)
            between = tl.where(apart >> level == 1, negated, 0.0).to(dtype)
            inverse = gemm(gemm(blocks, between), blocks, inverse)
    return inverse


@triton.jit
def delta_conv_kernel(
    mixed, listing, x, rings, conv_weight, gain,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Writes Q, K and V to `mixed`. Each program takes one head of one of them, for one tile or a few."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    head, dims = tl.program_id(0), tl.arange(0, DIMS)[None, :]
    is_value = head >= 2 * KEY_HEADS
    channels = head * KEY_DIM + tl.maximum(head - 2 * KEY_HEADS, 0) * (VALUE_DIM - KEY_DIM) + dims
    in_head = dims < KEY_DIM if KEY_DIM == VALUE_DIM else dims < tl.where(is_value, VALUE_DIM, KEY_DIM)
    await_inputs(CHAINED)
    for tile in range(tl.program_id(1), tl.load(listing), tl.num_programs(1)):
        entry = listing + 2 + 6 * tile
        first, start, position = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 4)
        stop, ring = start + tl.load(entry + 2), rings + tl.load(entry + 3).to(tl.int64) * TAPS * CHANNELS
        for block in range(start, stop, ROWS):
            offsets = block + tl.arange(0, ROWS)[:, None]
            result = convolved(
                x + first * STRIDE, ring, tl.minimum(offsets, stop - 1), position, conv_weight, channels,
                in_head, gain, STRIDE, CHANNELS, TAPS,
            )  # fmt: skip
            if not is_value:
                squared = tl.sum(result * result, axis=1) + L2_EPS
                result *= tl.rsqrt(squared * tl.where(head < KEY_HEADS, KEY_DIM, 1))[:, None]
            tl.store(mixed + (first + offsets) * CHANNELS + channels, result, (offsets < stop) & in_head)


@triton.jit(do_not_specialize=["num_rows"])
def delta_solve_kernel(
    mixed, squares, decays, listing, gates, decay_weight, num_rows, b_gain, a_gain,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Writes the solver and the scores to `squares`, and what follows from G to `decays`.

    Each program takes one value head, for one tile or a few.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(0)
    await_inputs(CHAINED)
    for tile in tl.range(tl.program_id(1), tl.load(listing), tl.num_programs(1), disable_licm=True):
        entry = listing + 2 + 6 * tile
        order, keys = tl.arange(0, TILE), tl.arange(0, KEYS)[None, :]
        row, inside = (tl.load(entry) + tl.load(entry + 1)).to(tl.int64), order < tl.load(entry + 2)
        queries = mixed + row * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
        q_at, in_keys = order[:, None] * CHANNELS + keys, inside[:, None] & (keys < KEY_DIM)
        q = tl.load(queries + q_at, in_keys, other=0.0)
        k = tl.load(queries + KEY_HEADS * KEY_DIM + q_at, in_keys, other=0.0)
        gate_rows = gates + (row + order) * 2 * HEADS
        beta, log_decay = load_gates(gate_rows, decay_weight, head, inside, b_gain, a_gain, HEADS)
        summed = tl.cumsum(log_decay, 0)
        pairs = decays + (head * num_rows + row + order) * 2
        tl.store(pairs, tl.exp(summed), inside)
        tl.store(pairs + 1, tl.exp(tl.min(summed, axis=0) - summed), inside)
        below = order[:, None] - order[None, :]
        between = tl.exp(tl.where(below >= 0, summed[:, None] - summed[None, :], float("-inf")))
        square = (
            squares + (row * HEADS + head) * 2 * TILE + (order[:, None] * HEADS * 2 * TILE + order[None, :])
        )
        tl.store(square + TILE, gemm(q, k.T) * between, inside[:, None])
        lower = gemm(k, k.T) * between * beta[:, None]
        inverse = _invert(lower, TILE, tl.float32 if k.dtype == tl.float32 else tl.float16)
        tl.store(square, inverse * beta[None, :], inside[:, None])
