"""FP8 GEMMs, for the shapes at which we beat cuBLASLt: few rows, or a fused gated activation."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained, multiprocessors, narrow, new_rows
from llmctl.runtime.kernels.tuning.linear import LinearTiles


class Epilogue(NamedTuple):
    """What happens to the sums before the GEMM's scales multiply them."""

    row_scales: torch.Tensor | None = None
    column_scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    bias_gain: float | None = None


@triton.jit
def _finish(acc, rows, columns, count, row_scales, column_scales, bias, bias_gain):
    if row_scales is not None:
        acc *= tl.load(row_scales + rows, rows < count, other=0.0)
    if column_scales is not None:
        acc *= tl.load(column_scales + columns)
    if bias is not None:
        acc += tl.load(bias + columns).to(tl.float32) * bias_gain
    return acc


@triton.jit(do_not_specialize=["count"])
def thin_linear_kernel(
    out, x, weight, row_scales, column_scales, bias, bias_gain, count, scale, up_scale,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """All rows fit one tile, so each program streams its share of the weights once."""
    lanes, rows, depth = tl.arange(0, COLUMNS), tl.arange(0, ROWS), tl.arange(0, STEP)
    # A gated tile holds the same columns of both halves.
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    columns = tl.program_id(0) * OUTPUTS + lanes % OUTPUTS + lanes // OUTPUTS * WIDTH
    weights = weight + columns[:, None].to(tl.int64) * DEPTH
    await_inputs(CHAINED)
    acc = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, DEPTH, STEP):
        w = tl.load(weights + start + depth[None, :], eviction_policy="evict_first")
        a = tl.load(x + rows[:, None] * DEPTH + start + depth[None, :], rows[:, None] < count, other=0.0)
        acc = tl.dot(w, tl.trans(a), acc)
    acc = _finish(acc, rows[None, :], columns[:, None], count, row_scales, column_scales, bias, bias_gain)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, [2, OUTPUTS, ROWS]), [1, 2, 0]))
        result = gated(gate * scale, up * up_scale, GELU)
    else:
        result = acc * scale
    at = rows[None, :] * WIDTH + tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    tl.store(out + at, narrow(result, out.dtype.element_ty), rows[None, :] < count)


@triton.jit(do_not_specialize=["count"])
def tiled_linear_kernel(
    out, x, weight, row_scales, column_scales, bias, bias_gain, count, scale, up_scale,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Takes tensor descriptors. Tiles run down bands of rows, so that neighbours share the L2 cache."""
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    down = tl.cdiv(count, ROWS)
    await_inputs(CHAINED)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        top = tile // (BAND * ACROSS) * BAND
        height = tl.minimum(down - top, BAND)
        row = (top + tile % (BAND * ACROSS) % height) * ROWS
        column = tile % (BAND * ACROSS) // height * OUTPUTS
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, DEPTH, STEP):
            w = weight.load([0, column, start]).reshape(COLUMNS, STEP)
            acc = tl.dot(x.load([row, start]), w.T, acc)
        rows, lanes = row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        columns = (column + lanes % OUTPUTS) % WIDTH + lanes // OUTPUTS * WIDTH
        acc = _finish(acc, rows, columns, count, row_scales, column_scales, bias, bias_gain)
        if GATED:
            gate, up = tl.split(tl.permute(tl.reshape(acc, [ROWS, 2, OUTPUTS]), [0, 2, 1]))
            result = gated(gate * scale, up * up_scale, GELU)
        else:
            result = acc * scale
        out.store([row, column], narrow(result, out.dtype))


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: tuple[float, ...],
    dtype: torch.dtype,
    tiles: LinearTiles,
    epilogue: Epilogue | None = None,
    gelu: bool = False,
) -> torch.Tensor:
    """`x @ weight.T * scale`. With two scales, the gated activation of its halves, each times its own."""
    (count, depth), parts = x.shape, len(scales)
    width, outputs = len(weight) // parts, tiles.columns // parts
    out = new_rows(x, width, dtype)
    numbers = (*(epilogue or Epilogue()), count, scales[0], scales[-1])
    shape = (*numbers, width, depth, parts == 2, gelu, tiles.rows, tiles.columns, tiles.step)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, **chained(x.device)}
    if not tiles.band:
        thin_linear_kernel[(width // outputs,)](out, x, weight, *shape, **options)
        return out
    programs = triton.cdiv(count, tiles.rows) * triton.cdiv(width, outputs)
    tiled_linear_kernel[(min(programs, tiles.resident * multiprocessors(x.device)),)](
        TensorDescriptor.from_tensor(out, [tiles.rows, outputs]), *operands(x, weight, parts, tiles),
        *shape, tiles.band, **options,
    )  # fmt: skip
    return out


def operands(
    x: torch.Tensor, weight: torch.Tensor, parts: int, tiles: LinearTiles
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Filling in rows beyond a tensor's end is far slower than reading rows, so `x` takes what room it has.

    Whatever those rows hold reaches only rows of the result that are not stored.
    """
    count, depth = x.shape
    room = (x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()) // depth
    x = x.as_strided((min(room, triton.cdiv(count, tiles.rows) * tiles.rows), depth), (depth, 1))
    return (
        TensorDescriptor.from_tensor(x, [tiles.rows, tiles.step]),
        TensorDescriptor.from_tensor(
            weight.view(parts, -1, depth), [parts, tiles.columns // parts, tiles.step]
        ),
    )
