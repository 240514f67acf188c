"""One launch that multiplies each expert's rows by that expert's weights.

The grid is as large as the worst routing needs. Each program works out from the experts' counts which tile
is its own, so an expert that has no rows is never read. Without routes it is an ordinary GEMM.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained, narrow
from llmctl.runtime.kernels.expert_tiles import GemmTiles
from llmctl.runtime.kernels.gemm_tile import multiply
from llmctl.runtime.kernels.group_scales import quantize_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.routing import Routes
from llmctl.runtime.weights.experts import Encoding, ExpertWeights


class Rows(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None
    """Of FP8 values: `[rows, groups]`, or for an output with calibrated scales, `[experts]`."""


class Activation(NamedTuple):
    gelu: bool = False
    limit: float = 0.0
    """If positive, the activation is gpt-oss's SwiGLU, whose inputs are clamped to this."""


@triton.jit
def activate(gate, up, GELU: tl.constexpr, LIMIT: tl.constexpr):
    if LIMIT > 0:  # `g * sigmoid(1.702 * g)` is `silu(1.702 * g) / 1.702`.
        gate, up = tl.minimum(gate, LIMIT) * 1.702, (tl.clamp(up, -LIMIT, LIMIT) + 1.0) * (1 / 1.702)
    return gated(gate, up, GELU)


@triton.jit
def find_tile(counts, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, ACROSS: tl.constexpr):
    """This program's expert, its number of rows, the rows before them, and the program's index within it."""
    experts = tl.arange(0, LANES)
    sizes = tl.load(counts + experts, experts < EXPERTS, other=0, cache_modifier=".cg")
    programs = tl.cdiv(sizes, ROWS) * ACROSS
    earlier = tl.cumsum(programs, axis=0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    count, before = tl.sum(tl.where(experts == expert, sizes, 0)), tl.sum(tl.where(earlier, sizes, 0))
    return expert, count, before, tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0))


@triton.jit
def finish(acc, scales, input_scales, bias, expert, channels):
    if scales is not None:
        factors = tl.load(scales + channels)
        acc *= (factors if input_scales is None else factors * tl.load(input_scales + expert))[None, :]
    if bias is not None:
        acc += tl.load(bias + channels).to(tl.float32)[None, :]
    return acc


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    out, out_scales, x, x_scales, weight, scales, block_scales, input_scales, exponents, groups, bias,
    counts, members, tokens,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    GATED: tl.constexpr, GELU: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, SWAP: tl.constexpr, TMA: tl.constexpr,
    PTX: tl.constexpr, GROUPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The gated GEMM reads tokens and writes rows sorted by expert. The other takes those to assignments."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    # The routes are final once the gated GEMM has started, so only that one has to wait for them.
    WAITS_FIRST: tl.constexpr = GATED and counts is not None
    if WAITS_FIRST:
        await_inputs(CHAINED)
    if counts is None:
        expert, count, before, index = tl.zeros([], tl.int32), tokens, 0, tl.program_id(0)
    else:
        expert, count, before, index = find_tile(counts, EXPERTS, LANES, ROWS, ACROSS)
    if count == 0:
        return
    # Neighbouring programs share their weights, which they then find in the L2 cache.
    places = index % tl.cdiv(count, ROWS) * ROWS + tl.arange(0, ROWS)
    column, live = index // tl.cdiv(count, ROWS) * COLUMNS, places < count
    outputs = column + tl.arange(0, COLUMNS)
    columns = outputs % WIDTH if WIDTH % COLUMNS else outputs
    matrix = expert * 2 if GATED else expert
    sources = (before + places).to(tl.int64)
    targets = sources
    if counts is not None:
        assignments = tl.load(members + expert * tokens + places, live, 0, cache_modifier=".cg").to(tl.int64)
        if GATED:
            sources = assignments // TOP_K
        else:
            targets = assignments
    if not WAITS_FIRST:
        await_inputs(CHAINED)
    first, second = multiply(
        x, x_scales, sources, live, weight, block_scales, exponents, groups, matrix, column, columns,
        WIDTH, DEPTH, GATED, STEP, SWAP, TMA, PTX, GROUPS, scales is not None,
    )  # fmt: skip
    result = finish(first, scales, input_scales, bias, expert, matrix * WIDTH + columns)
    if GATED:
        up = finish(second, scales, input_scales, bias, expert, (matrix + 1) * WIDTH + columns)
        result = activate(result, up, GELU, LIMIT)
    inside = live[:, None] & (outputs[None, :] < WIDTH)
    if out_scales is None:
        rounded = result.to(out.dtype.element_ty)
    elif block_scales is None:
        rounded = narrow(result * (1.0 / tl.load(out_scales + expert)), tl.float8e4nv)
    else:
        rounded, found = quantize_rows(tl.where(inside, result, 0.0) if WIDTH % COLUMNS else result)
        tl.store(out_scales + targets * ACROSS + column // COLUMNS, found, live)
    tl.store(out + targets[:, None] * WIDTH + outputs[None, :], rounded, inside)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """At worst, every expert that has rows ends in a tile with only one."""
    return (rows + min(experts, rows) * (height - 1)) // height


def grouped_gemm(
    out: Rows,
    x: Rows,
    weights: ExpertWeights,
    routes: Routes | None,
    tiles: GemmTiles,
    activation: Activation = Activation(),  # noqa: B008  (It is immutable.)
) -> None:
    """Weights of two parts are gate and up. Only tiles that are one group wide can quantize in groups."""
    experts, parts, width, _ = weights.weight.shape
    rows, depth, device = len(out.values), x.values.shape[1], x.values.device
    counts, members = routes[:2] if routes else (None, None)
    tokens, top_k = routes.gates.shape if routes else (rows, 1)
    swap = tiles.rows < 64 or weights.weight.dtype == torch.int16
    groups, span_groups = weights.groups, 0
    if groups is not None:
        span_groups = groups.shape[2] // triton.cdiv(depth, 128)
    if groups is not None and weights.encoding == Encoding.INT4:  # A scale and its zero are loaded as one.
        groups = groups.view(torch.int32 if groups.itemsize == 2 else torch.int64)
    tma = tiles.tma and depth * weights.weight.itemsize % 16 == 0
    weight: torch.Tensor | TensorDescriptor = weights.weight
    if tma:
        box = [tiles.columns, tiles.step if weights.block_scales is None else 128]
        weight = TensorDescriptor.from_tensor(weights.weight.view(-1, depth), box)
    launch(grouped_gemm_kernel, (most_tiles(rows, experts, tiles.rows) * triton.cdiv(width, tiles.columns),))(
        *out, *x, weight, weights.scales, weights.block_scales,
        weights.input_scales, weights.exponents, groups, weights.bias, counts, members, tokens,
        experts, triton.next_power_of_2(experts), top_k, width, depth, parts == 2, *activation,
        tiles.rows, tiles.columns, tiles.step, swap, tma, x.values.is_cuda, span_groups,
        num_warps=tiles.warps, num_stages=tiles.stages, **chained(device),
    )  # fmt: skip
