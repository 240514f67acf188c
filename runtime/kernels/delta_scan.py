"""The serial part of a prompt's delta rule, whose terms delta_chunked.py defines, and the gated norm."""

import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, narrow
from llmctl.runtime.kernels.delta_chunked import TABLE_ROWS, gemm
from llmctl.runtime.kernels.delta_recurrent import SHORT_CHUNK, silu


@triton.jit(do_not_specialize=["num_rows"])
def delta_scan_kernel(
    mixed, squares, decays, listing, states, chunks, positions, num_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Each program takes `VALUES` columns of one value head, of several chunks. O replaces V in `mixed`.

    Everything is transposed, which makes the state and what follows from it the left operand of every GEMM.
    The tensor cores take that operand from registers, so nothing on the serial path visits shared memory.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    PARTS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    head, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    order, keys, values = (
        tl.arange(0, TILE),
        tl.arange(0, KEYS)[None, :],
        part * VALUES + tl.arange(0, VALUES),
    )
    q_at = order[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    v_at = order[:, None] * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values[None, :]
    square_at = (order[:, None] * HEADS + head) * 2 * TILE + order[None, :]
    in_state = (values[:, None] < VALUE_DIM) & (keys < KEY_DIM)
    await_inputs(CHAINED)
    for number in range(tl.program_id(1), tl.load(listing + 1), tl.num_programs(1)):
        chunk = chunks + 4 * tl.load(listing + 2 + 6 * number + 5)
        first, count, keep = tl.load(chunk).to(tl.int64), tl.load(chunk + 1), tl.load(chunk + 2)
        stored = states + (tl.load(chunk + 3).to(tl.int64) * HEADS + head) * (KEY_DIM * VALUE_DIM)
        entries = stored + (keys * VALUE_DIM + values[:, None])
        state = tl.load(entries, in_state & (tl.load(positions + first) > 0), other=0.0)
        for drafts in range(0, 1 + (keep < count)):
            stop = tl.where(drafts == 0, keep, count)
            for start in tl.range(drafts * keep, stop, TILE, num_stages=STAGES):
                row, inside = first + start, order < stop - start
                tile, square = mixed + row * CHANNELS, squares + row * HEADS * 2 * TILE + square_at
                in_keys = inside[:, None] & (keys < KEY_DIM)
                in_values = inside[:, None] & (values[None, :] < VALUE_DIM)
                q = tl.load(tile + q_at, in_keys, other=0.0)
                k = tl.load(tile + KEY_HEADS * KEY_DIM + q_at, in_keys, other=0.0)
                v = tl.load(tile + v_at, in_values, other=0.0)
                solver = tl.load(square, inside[:, None], other=0.0)
                scores = tl.load(square + TILE, inside[:, None], other=0.0)
                pairs = decays + (head * num_rows + row) * 2
                both = tl.load(pairs + order[:, None] * 2 + tl.arange(0, 2), inside[:, None], other=0.0)
                since_start, until_end = tl.split(both)
                whole = tl.load(pairs + 2 * tl.minimum(stop - start, TILE) - 2)

                rounded = state.to(k.dtype)
                corrections = gemm(gemm(rounded, k.T) * -since_start, solver.T, gemm(v.T, solver.T))
                outputs = gemm(corrections, scores.T, gemm(rounded, q.T) * since_start)
                state = gemm(corrections * until_end, k, state * whole)
                tl.store(tile + v_at, outputs.to(k.dtype).T, in_values)
            if drafts == 0:
                tl.store(entries, state, in_state)


@triton.jit(do_not_specialize=["num_chunks", "first_row"])
def delta_finish_kernel(
    out, mixed, x, rings, chunks, norm_weight, positions, num_chunks, first_row, z_gain, eps, inverse_scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One program for each row after the decodes: the gated norm of a long chunk's row, or zeros for padding.

    The last kept rows of every chunk go to its ring here, when nothing reads the ring any more.
    """
    V_AT: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = V_AT + HEADS * VALUE_DIM
    row = first_row + tl.program_id(0)
    owner = 0  # Counted from 1.
    for start in range(0, num_chunks, TABLE_ROWS):
        at = start + tl.arange(0, TABLE_ROWS)
        offset = row - tl.load(chunks + 4 * at, at < num_chunks, other=0)
        owns = (offset >= 0) & (offset < tl.load(chunks + 4 * at + 1, at < num_chunks, other=0))
        owner += tl.sum(tl.where(owns, at + 1, 0))
    chunk = chunks + 4 * (owner - 1)
    count = tl.load(chunk + 1, owner > 0, other=0)
    kept_after = tl.load(chunk, owner > 0, other=0) + tl.load(chunk + 2, owner > 0, other=0) - 1 - row
    heads, values = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, VALUES)[None, :]
    columns, inside = heads * VALUE_DIM + values, (heads < HEADS) & (values < VALUE_DIM)
    norm = tl.load(norm_weight + values, values < VALUE_DIM, other=0.0) * inverse_scale
    source = x + row.to(tl.int64) * (CHANNELS + HEADS * VALUE_DIM)
    await_inputs(CHAINED)

    if (count == 0) | (count > SHORT_CHUNK):
        o = tl.load(mixed + row.to(tl.int64) * CHANNELS + V_AT + columns, inside & (count > 0), other=0.0)
        z = tl.load(source + CHANNELS + columns, inside & (count > 0), other=0.0).to(tl.float32)
        o = o.to(tl.float32)
        o *= tl.rsqrt(tl.sum(o * o, axis=1) / VALUE_DIM + eps)[:, None]
        result = narrow(o * norm * silu(z * z_gain), out.dtype.element_ty)
        tl.store(out + row.to(tl.int64) * HEADS * VALUE_DIM + columns, result, inside)
    if (kept_after >= 0) & (kept_after < TAPS):
        entry = rings + (tl.load(chunk + 3).to(tl.int64) * TAPS + tl.load(positions + row) % TAPS) * CHANNELS
        for block in tl.static_range(0, CHANNELS, 4096):
            channels = block + tl.arange(0, 4096)
            tl.store(entry + channels, tl.load(source + channels, channels < CHANNELS), channels < CHANNELS)
