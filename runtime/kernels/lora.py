"""LoRA for a batch of mixed adapters, with no sorting: all adapters' columns, masked to each row's own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained, narrow
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.kernels.tuning.lora import FEW_ROWS, ShrinkTiles, shrink_tiles


class Gate(NamedTuple):
    """The activation to apply to a gate and its partner, once both have their terms."""

    gate_gain: float = 1.0
    up_gain: float = 1.0
    gelu: bool = False


@triton.jit
def _widen(x, dtype: tl.constexpr):
    """From FP8 to bfloat16 the hardware converts one value at a time, which is slower than moving the bits.

    They land in a number 2^120 times too small, which is exact for subnormals too.
    """
    if x.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, gain, nothing;
            mov.b32 gain, 0x7b807b80;
            mov.b32 nothing, 0x80008000;
            prmt.b32 low, $2, 0, 0x9180;
            prmt.b32 high, $2, 0, 0xb3a2;
            shl.b32 low, low, 4;
            shl.b32 high, high, 4;
            and.b32 low, low, 0x87f087f0;
            and.b32 high, high, 0x87f087f0;
            fma.rn.bf16x2 $0, low, gain, nothing;
            fma.rn.bf16x2 $1, high, gain, nothing;
            }""",
            "=r,=r,r", [x.to(tl.int8, bitcast=True)], dtype=tl.bfloat16, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        return x.to(dtype)


@triton.jit(do_not_specialize=["count"])
def lora_shrink_kernel(
    sums, x, pool, owners, columns, count, first_scale, second_scale, third_scale,
    OFFSET: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, TOTAL: tl.constexpr,
    TILES: tl.constexpr, SHARE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """`sums[split, part, row, column]` is a share of `x[row] . A[column]`, or 0 for another's column."""
    part, split = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    mine = tl.load(owners + rows, rows < count, other=0, cache_modifier=".cg")[None, :]
    lanes, reach = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.num_programs(2) * COLUMNS
    places = tl.load(columns + 2 * lanes, cache_modifier=".cg")
    holders = tl.load(columns + 2 * lanes + 1, cache_modifier=".cg")
    for _ in tl.range(tl.program_id(2) * COLUMNS, columns_in_use(columns, TOTAL, TILES), reach, num_stages=1):
        own = (holders[:, None] == mine) & (mine > 0)
        needed = tl.max(own.to(tl.int32)) > 0
        await_inputs(CHAINED)
        acc = tl.zeros([COLUMNS, ROWS], tl.float32)
        if needed:
            factors = pool + places[:, None].to(tl.int64) * LENGTH + OFFSET + part * DEPTH
            inputs = x + rows[:, None].to(tl.int64) * DEPTH
            for start in range(0, SHARE, STEP):
                at = split * SHARE + start + tl.arange(0, STEP)[None, :]
                inside = at < DEPTH if DEPTH % SHARE else tl.full([1, STEP], True, tl.int1)
                a = tl.load(factors + at, inside, other=0.0)
                values = tl.load(inputs + at, inside & (rows[:, None] < count), other=0.0)
                acc = tl.dot(a, tl.trans(_widen(values, a.dtype)), acc, input_precision="ieee")
        scale = tl.where(part == 0, first_scale, tl.where(part == 1, second_scale, third_scale))
        out = sums + (tl.program_id(0) * count + rows[None, :]) * TOTAL + lanes[:, None]
        tl.store(out, tl.where(own, acc * scale, 0.0).to(sums.dtype.element_ty), rows[None, :] < count)
        lanes += reach
        places = tl.load(columns + 2 * lanes, lanes < TOTAL, other=0, cache_modifier=".cg")
        holders = tl.load(columns + 2 * lanes + 1, lanes < TOTAL, other=0, cache_modifier=".cg")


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
    lanes, part = tl.arange(0, 64), second + third
    # These are on their way while the kernel before runs.
    used = columns_in_use(columns, TOTAL, TILES)
    b = load_factors(pool, columns, lanes, outputs, end, OFFSET, LENGTH)
    if GATED:
        up_b = load_factors(pool, columns, lanes, outputs, end, OFFSET + FIRST, LENGTH)
    await_inputs(CHAINED)
    acc = tl.load(y + at, inside, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(y + at + FIRST, inside, other=0.0).to(tl.float32)
        up = add_term(up, up_b, sums, 1, rows, lanes, count, PARTS, TOTAL, SPLITS)
    acc = add_term(acc, b, sums, part, rows, lanes, count, PARTS, TOTAL, SPLITS)
    for first in range(64, used, 64):
        b = load_factors(pool, columns, first + lanes, outputs, end, OFFSET, LENGTH)
        acc = add_term(acc, b, sums, part, rows, first + lanes, count, PARTS, TOTAL, SPLITS)
        if GATED:
            b = load_factors(pool, columns, first + lanes, outputs, end, OFFSET + FIRST, LENGTH)
            up = add_term(up, b, sums, 1, rows, first + lanes, count, PARTS, TOTAL, SPLITS)
    if GATED:
        acc, at = gated(acc * gate_gain, up * up_gain, GELU), rows.to(tl.int64) * FIRST + outputs
    tl.store(out + at, narrow(acc, out.dtype.element_ty), inside)


@triton.jit
def columns_in_use(columns, TOTAL: tl.constexpr, TILES: tl.constexpr):
    """In whole tiles of 64. The first always counts, so that some program waits for the inputs."""
    firsts = 64 * tl.arange(0, TILES)
    holders = tl.load(columns + 2 * firsts + 1, firsts < TOTAL, other=0, cache_modifier=".cg")
    return tl.sum(tl.where((holders > 0) | (firsts == 0), 64, 0))


@triton.jit
def load_factors(pool, columns, lanes, outputs, end, OFFSET: tl.constexpr, LENGTH: tl.constexpr):
    places = tl.load(columns + 2 * lanes, cache_modifier=".cg").to(tl.int64)
    return tl.load(
        pool + places[:, None] * LENGTH + OFFSET + outputs, outputs < end, other=0.0, cache_modifier=".cg"
    )


@triton.jit
def add_term(
    acc, b, sums, part, rows, lanes, count, PARTS: tl.constexpr, TOTAL: tl.constexpr, SPLITS: tl.constexpr
):
    total = tl.zeros([rows.shape[0], 64], tl.float32)
    for split in tl.static_range(SPLITS):
        share = sums + ((split * PARTS + part) * count + rows) * TOTAL + lanes[None, :]
        total += tl.load(share, rows < count, other=0.0).to(tl.float32)
    return tl.dot(total.to(b.dtype), b, acc, input_precision="ieee")


def shrink(op: LoraParams, width: int, step: LoraState, tiles: ShrinkTiles) -> int:
    """Fill the workspace for a GEMM of this width, and return in how many shares each sum is."""
    (count, depth), parts, total = step.source.shape, len(op.widths(width)), len(step.columns)
    share = triton.cdiv(depth, tiles.step * tiles.splits) * tiles.step
    splits = triton.cdiv(depth, share)
    # Programs for columns that are not in use would hold up the others, so each takes further ones in turn.
    reach = min(total, 128 if count <= FEW_ROWS else 64)
    grid = splits * parts, triton.cdiv(count, tiles.rows), reach // tiles.columns
    launch(lora_shrink_kernel, grid)(
        step.workspace, step.source, step.pool, step.owners, step.columns, count, *op.scales,
        op.offset, step.pool.shape[1], depth, parts, total, triton.next_power_of_2(total // 64), share,
        tiles.rows, tiles.columns, tiles.step, num_warps=tiles.warps, num_stages=tiles.stages,
        **chained(step.source.device),
    )  # fmt: skip
    return splits


def lora(
    op: LoraParams, out: torch.Tensor, y: torch.Tensor, step: LoraState, gate: Gate | None = None
) -> None:
    """Add the adapters' terms to `y`, the output of any GEMM."""
    (count, depth), widths, total = step.source.shape, op.widths(y.shape[1]), len(step.columns)
    splits = shrink(op, y.shape[1], step, shrink_tiles(count, depth, step.pool.dtype))
    if step.pool.dtype == torch.float32:
        rows, outputs = 16, 32
    else:
        rows, outputs = (32, 64) if count <= FEW_ROWS else (64, 128)
    tiles = sum(triton.cdiv(width, outputs) for width in widths[: 1 if gate else None])
    gate_gain, up_gain, gelu = gate or Gate()
    launch(lora_expand_kernel, (tiles, triton.cdiv(count, rows)))(
        out, y, step.workspace, step.pool, step.columns, count, gate_gain, up_gain,
        op.offset + len(widths) * depth, step.pool.shape[1], op.first_width, op.second_width, y.shape[1],
        len(widths), total, triton.next_power_of_2(total // 64), splits, rows, outputs, bool(gate), gelu,
        num_stages=1, **chained(y.device),
    )  # fmt: skip
