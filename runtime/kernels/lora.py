"""LoRA for a batch of mixed adapters, with no sorting: all adapters' columns, masked to each row's own."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained, narrow

if TYPE_CHECKING:
    from llmctl.runtime.plugins.lora import Lora, LoraState

FEW_ROWS, MAX_SPLITS = 256, 16
"""Up to so many rows, the input's width is split among programs, so that enough of them read the pool."""


class Gate(NamedTuple):
    """The activation to apply to a gate and its partner, once both have their terms."""

    gate_gain: float = 1.0
    up_gain: float = 1.0
    gelu: bool = False


@triton.jit(do_not_specialize=["count"])
def lora_shrink_kernel(
    sums, x, pool, owners, columns, count, first_scale, second_scale, third_scale,
    OFFSET: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, TOTAL: tl.constexpr,
    SHARE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    BESIDE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """`sums[split, part, row, column]` is a share of `x[row] . A[column]`, or 0 for another's column."""
    if BESIDE:
        gdc_launch_dependents()
    else:
        await_inputs(CHAINED)
    part, split = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(2) * COLUMNS
    # The second kernel reads whole tiles of 64, so a tile is skipped only if those are all unused.
    if tl.load(columns + first // 64 * 128 + 1, cache_modifier=".cg") > 0:
        lanes = first + tl.arange(0, COLUMNS)
        holders = tl.load(columns + 2 * lanes + 1, cache_modifier=".cg")
        own = tl.load(owners + rows, rows < count, other=0, cache_modifier=".cg")[:, None] == holders[None, :]
        own &= holders[None, :] > 0
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        if tl.max(own.to(tl.int32)) > 0:
            places = tl.load(columns + 2 * lanes, cache_modifier=".cg").to(tl.int64)
            factors = pool + places[:, None] * LENGTH + OFFSET + part * DEPTH
            inputs = x + rows[:, None].to(tl.int64) * DEPTH
            for start in range(0, SHARE, STEP):
                at = split * SHARE + start + tl.arange(0, STEP)[None, :]
                a = tl.load(factors + at, at < DEPTH, other=0.0, cache_modifier=".cg")
                values = tl.load(
                    inputs + at, (at < DEPTH) & (rows[:, None] < count), other=0.0, cache_modifier=".cg"
                )
                acc = tl.dot(values.to(a.dtype), tl.trans(a), acc, input_precision="ieee")
        scale = tl.where(part == 0, first_scale, tl.where(part == 1, second_scale, third_scale))
        out = sums + (tl.program_id(0) * count + rows[:, None]) * TOTAL + lanes[None, :]
        tl.store(out, tl.where(own, acc * scale, 0.0).to(sums.dtype.element_ty), rows[:, None] < count)
    if BESIDE and tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        gdc_wait()  # So that whoever waits for this kernel has waited for the product too.


@triton.jit(do_not_specialize=["count"])
def lora_expand_kernel(
    out, y, sums, pool, columns, count, gate_gain, up_gain,
    OFFSET: tl.constexpr, LENGTH: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, TOTAL: tl.constexpr, TILES: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """`out = y + sums @ B`, where no tile crosses into the next part; or the gated activation of that."""
    SECOND_TILE: tl.constexpr = (FIRST + OUTPUTS - 1) // OUTPUTS
    THIRD_TILE: tl.constexpr = SECOND_TILE + (SECOND + OUTPUTS - 1) // OUTPUTS
    tile = tl.program_id(0)
    second, third = (tile >= SECOND_TILE).to(tl.int32), (tile >= THIRD_TILE).to(tl.int32)
    start = second * FIRST + third * SECOND
    end = FIRST + second * SECOND + third * (WIDTH - FIRST - SECOND)
    tile -= second * SECOND_TILE + third * (THIRD_TILE - SECOND_TILE)
    outputs = (start + tile * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    at, inside = rows.to(tl.int64) * WIDTH + outputs, (rows < count) & (outputs < end)
    lanes, part, firsts = tl.arange(0, 64), second + third, 64 * tl.arange(0, TILES)
    # These are on their way while the product runs.
    holders = tl.load(columns + 2 * firsts + 1, firsts < TOTAL, other=0, cache_modifier=".cg")
    used = tl.sum(tl.where(holders > 0, 64, 0))
    b = _factors(pool, columns, lanes, outputs, end, OFFSET, LENGTH)
    if GATED:
        up_b = _factors(pool, columns, lanes, outputs, end, OFFSET + FIRST, LENGTH)
    await_inputs(CHAINED)
    acc = tl.load(y + at, inside, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(y + at + FIRST, inside, other=0.0).to(tl.float32)
        up = _add_term(up, up_b, sums, 1, rows, lanes, count, used, PARTS, TOTAL, SPLITS)
    acc = _add_term(acc, b, sums, part, rows, lanes, count, used, PARTS, TOTAL, SPLITS)
    for first in range(64, used, 64):
        b = _factors(pool, columns, first + lanes, outputs, end, OFFSET, LENGTH)
        acc = _add_term(acc, b, sums, part, rows, first + lanes, count, used, PARTS, TOTAL, SPLITS)
        if GATED:
            b = _factors(pool, columns, first + lanes, outputs, end, OFFSET + FIRST, LENGTH)
            up = _add_term(up, b, sums, 1, rows, first + lanes, count, used, PARTS, TOTAL, SPLITS)
    if GATED:
        acc, at = gated(acc * gate_gain, up * up_gain, GELU), rows.to(tl.int64) * FIRST + outputs
    tl.store(out + at, narrow(acc, out.dtype.element_ty), inside)


@triton.jit
def _factors(pool, columns, lanes, outputs, end, OFFSET: tl.constexpr, LENGTH: tl.constexpr):
    places = tl.load(columns + 2 * lanes, cache_modifier=".cg").to(tl.int64)
    return tl.load(
        pool + places[:, None] * LENGTH + OFFSET + outputs, outputs < end, other=0.0, cache_modifier=".cg"
    )


@triton.jit
def _add_term(
    acc,
    b,
    sums,
    part,
    rows,
    lanes,
    count,
    used,
    PARTS: tl.constexpr,
    TOTAL: tl.constexpr,
    SPLITS: tl.constexpr,
):
    total = tl.zeros([rows.shape[0], 64], tl.float32)
    for split in tl.static_range(SPLITS):
        share = sums + ((split * PARTS + part) * count + rows) * TOTAL + lanes[None, :]
        total += tl.load(share, (rows < count) & (used > 0), other=0.0).to(tl.float32)
    return tl.dot(total.to(b.dtype), b, acc, input_precision="ieee")


def lora(
    op: "Lora",
    out: torch.Tensor,
    y: torch.Tensor,
    step: "LoraState",
    *,
    gate: Gate | None = None,
    beside: bool = False,
) -> None:
    """`beside` lets the first kernel run while the product does, which must then be one of our kernels."""
    (count, depth), widths, total = step.source.shape, op.widths(y.shape[1]), len(step.columns)
    few, wide = count <= FEW_ROWS, step.pool.dtype != torch.float32
    size = (256 if few else 128) if wide else 32
    share = triton.cdiv(depth, size * min(MAX_SPLITS, triton.cdiv(depth, 1024)) if few else size) * size
    splits, launch = triton.cdiv(depth, share), chained(y.device)
    columns = 16 if few else 64
    lora_shrink_kernel[(splits * len(widths), triton.cdiv(count, 64), total // columns)](
        step.workspace, step.source, step.pool, step.owners, step.columns, count, *op.scales,
        op.offset, step.pool.shape[1], depth, len(widths), total, share, 64, columns, size,
        beside and few and launch["CHAINED"], num_stages=3, **launch,
    )  # fmt: skip
    rows, outputs = 16 if few and not (gate and wide) else 64, 32 if not wide else 64 if gate else 128
    tiles = sum(triton.cdiv(width, outputs) for width in widths[: 1 if gate else None])
    gate_gain, up_gain, gelu = gate or Gate()
    lora_expand_kernel[(tiles, triton.cdiv(count, rows))](
        out, y, step.workspace, step.pool, step.columns, count, gate_gain, up_gain,
        op.offset + len(widths) * depth, step.pool.shape[1], op.first_width, op.second_width, y.shape[1],
        len(widths), total, triton.next_power_of_2(total // 64), splits, rows, outputs, bool(gate), gelu,
        num_stages=1, **launch,
    )  # fmt: skip
