"""An FP8 GEMM that adds the adapters' terms to its own tiles, and runs while their sums are computed."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained, narrow, new_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.linear import operands
from llmctl.runtime.kernels.lora import Gate, add_term, columns_in_use, load_factors, shrink
from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.kernels.tuning.lora import AdaptedTiles


@triton.jit(do_not_specialize=["count"])
def lora_linear_kernel(
    out, x, weight, sums, pool, columns, count, scale, gate_gain, up_gain,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, OFFSET: tl.constexpr, LENGTH: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, PARTS: tl.constexpr, TOTAL: tl.constexpr, TILES: tl.constexpr,
    SPLITS: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """It must follow the shrink kernel, which lets it start only once `x` is ready."""
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    ACROSS: tl.constexpr = WIDTH // OUTPUTS
    if CHAINED and not GATED:  # A gated GEMM fills the GPU, and the next would crowd into the gaps.
        gdc_launch_dependents()
    top, tile = tl.program_id(0) // (BAND * ACROSS) * BAND, tl.program_id(0) % (BAND * ACROSS)
    height = tl.minimum(tl.cdiv(count, ROWS) - top, BAND)
    row, column = (top + tile % height) * ROWS, tile // height * OUTPUTS
    rows, outputs = (row + tl.arange(0, ROWS))[:, None], (column + tl.arange(0, OUTPUTS))[None, :]
    lanes = tl.arange(0, 64)
    places = tl.load(columns + 2 * lanes, cache_modifier=".cg")
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, STEP):
        w = weight.load([0, column, start]).reshape(COLUMNS, STEP)
        acc = tl.dot(x.load([row, start]), w.T, acc)
    if GATED:
        y, up = tl.split(tl.permute(tl.reshape(acc * scale, [ROWS, 2, OUTPUTS]), [0, 2, 1]))
    else:
        y = acc * scale
    part = (column >= FIRST).to(tl.int32) + (column >= FIRST + SECOND).to(tl.int32)
    factors = pool + places[:, None].to(tl.int64) * LENGTH + OFFSET + outputs
    b = tl.load(factors, cache_modifier=".cg")
    if GATED:
        up_b = tl.load(factors + WIDTH, cache_modifier=".cg")
    used = columns_in_use(columns, TOTAL, TILES)
    await_inputs(CHAINED)
    y = add_term(y, b, sums, part, rows, lanes, count, PARTS, TOTAL, SPLITS)
    if GATED:
        up = add_term(up, up_b, sums, 1, rows, lanes, count, PARTS, TOTAL, SPLITS)
    for first in tl.range(64, used, 64, num_stages=1):
        b = load_factors(pool, columns, first + lanes, outputs, WIDTH, OFFSET, LENGTH)
        if GATED:
            up_b = load_factors(pool, columns, first + lanes, outputs, WIDTH, OFFSET + WIDTH, LENGTH)
        y = add_term(y, b, sums, part, rows, first + lanes, count, PARTS, TOTAL, SPLITS)
        if GATED:
            up = add_term(up, up_b, sums, 1, rows, first + lanes, count, PARTS, TOTAL, SPLITS)
    if GATED:
        y = gated(y * gate_gain, up * up_gain, GELU)
    tl.store(out + rows.to(tl.int64) * WIDTH + outputs, narrow(y, out.dtype.element_ty), rows < count)


def lora_linear(
    op: LoraParams,
    weight: torch.Tensor,
    scale: float,
    step: LoraState,
    dtype: torch.dtype,
    settings: AdaptedTiles,
    gate: Gate | None = None,
) -> torch.Tensor:
    """`step.source @ weight.T * scale` plus the adapters' terms; or the gated activation of that."""
    x, tiles, halves, total = step.source, settings.gemm, 2 if gate else 1, len(step.columns)
    (count, depth), parts = x.shape, len(op.widths(len(weight)))
    width, outputs = len(weight) // halves, tiles.columns // halves
    out = new_rows(x, width, dtype)
    gate_gain, up_gain, gelu = gate or Gate()
    splits = shrink(op, len(weight), step, settings.shrink)
    launch(lora_linear_kernel, (triton.cdiv(count, tiles.rows) * width // outputs,))(
        out, *operands(x, weight, halves, tiles),
        step.workspace, step.pool, step.columns, count, scale, gate_gain, up_gain,
        width, depth, op.offset + parts * depth, step.pool.shape[1], op.first_width, op.second_width,
        parts, total, triton.next_power_of_2(total // 64), splits, bool(gate), gelu,
        tiles.rows, tiles.columns, tiles.step, tiles.band,
        num_warps=tiles.warps, num_stages=tiles.stages, **chained(x.device),
    )  # fmt: skip
    return out
