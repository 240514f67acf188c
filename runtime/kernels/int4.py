"""GEMMs of 16-bit activations with 4-bit weights, which are widened in registers (W4A16).

INT4 and NVFP4 differ only in `widen`, and in that NVFP4 has a scale for each output besides.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.tuning.int4 import Int4Tiles
from llmctl.runtime.kernels.widening import widen
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.spans import SPAN

Packed = Int4Linear | Nvfp4Linear


@triton.jit
def prefetch(addresses):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


@triton.jit(do_not_specialize=["count", "ahead"])
def int4_linear_kernel(
    out, x, weight, groups, scales, bias, count, ahead,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLICES: tl.constexpr,
    PTX: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The weights are the dot's left operand, which tensor cores take from registers.

    With few rows there are too few tiles to fill a GPU, so each of `SLICES` warps takes a share of the depth.
    """
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    STORED: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    WORDS: tl.constexpr = (DEPTH + 127) // 128 * 32
    lanes, words = tl.arange(0, COLUMNS), tl.arange(0, 32)
    first = tl.program_id(1) * OUTPUTS
    # A gated tile holds the same columns of both halves.
    columns = first + lanes % OUTPUTS
    if WIDTH % OUTPUTS:
        columns %= WIDTH
    columns += lanes // OUTPUTS * WIDTH
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weights = weight + columns[:, None] * WORDS
    if PTX:  # No kernel writes weights, so they can be on their way while the kernel before still runs.
        for early in range(0, tl.minimum(ahead, DEPTH), 1024):
            spans = tl.minimum(early + tl.arange(0, 8)[None, :] * 128, DEPTH - 32)
            prefetch(weights + spans // 4)
            prefetch(groups + spans // GROUP * STORED + columns[:, None])
    await_inputs(CHAINED)
    if SLICES > 1:
        share = tl.arange(0, SLICES)[:, None, None] * 128
        acc = tl.zeros([SLICES, COLUMNS, ROWS], tl.float32)
    else:
        share = 0
        acc = tl.zeros([COLUMNS, ROWS], tl.float32)
    weights += share // 4 + words[None, :]
    for start in range(0, DEPTH, SLICES * 128):
        packed = tl.load(weights + start // 4, eviction_policy="evict_first")
        for run in tl.static_range(4):
            at = start + share + 32 * run
            if run == 0 or (GROUP % 128 != 0 and (run == 2 or GROUP % 64 != 0)):
                index = tl.minimum(at, DEPTH - 1) // GROUP if DEPTH % 128 else at // GROUP
                group = tl.load(groups + index * STORED + columns[:, None])
            depth = at + words[:, None]
            inside = (rows[None, :] < count) & (depth < DEPTH) if DEPTH % 128 else rows[None, :] < count
            a = tl.load(x + rows[None, :] * DEPTH + depth, inside, other=0.0)
            acc = tl.dot(widen(packed, group, run, scales is not None, x.dtype.element_ty, PTX), a, acc)
    total = tl.sum(acc, axis=0) if SLICES > 1 else acc
    if scales is not None:
        total *= tl.load(scales + columns[:, None])
    if bias is not None:
        total += tl.load(bias + columns[:, None]).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, [2, OUTPUTS, ROWS]), [1, 2, 0]))
        total = gated(gate, up, GELU)
    outputs = first + tl.arange(0, OUTPUTS)[:, None]
    tl.store(out + rows[None, :] * WIDTH + outputs, total, (rows[None, :] < count) & (outputs < WIDTH))


@triton.jit
def arrange_kernel(
    out, x, order, smoothing,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < DEPTH
    inputs = columns if order is None else tl.load(order + columns, inside, other=0)
    factors = 1.0 if smoothing is None else tl.load(smoothing + inputs, inside).to(tl.float32)
    # The GEMM may start already, to fetch weights. It waits for this kernel, which waits here.
    if CHAINED:
        gdc_launch_dependents()
    await_inputs(CHAINED)
    values = tl.load(x + row * INPUTS + inputs, inside).to(tl.float32)
    tl.store(out + row * DEPTH + columns, values * factors, inside)


@triton.jit
def unpack_kernel(
    out, weight, groups, scales,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]).to(tl.int64)
    words, span, inside = tl.arange(0, 32)[None, :], tl.program_id(0), columns < WIDTH
    packed = tl.load(weight + columns * ((DEPTH + 127) // 128 * 32) + span * 32 + words, inside)
    for run in tl.static_range(4):
        at = span * 128 + 32 * run
        group = tl.load(groups + at // GROUP * WIDTH + columns, inside & (at < DEPTH))
        values = widen(packed, group, run, scales is not None, out.dtype.element_ty, PTX)
        if scales is not None:
            values = values.to(tl.float32) * tl.load(scales + columns, inside)
        tl.store(out + columns * DEPTH + at + words, values, inside & (at + words < DEPTH))


def _scaling(weights: Packed) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """The kernels' `groups`, `scales` and `GROUP`."""
    if isinstance(weights, Nvfp4Linear):
        return weights.groups, weights.scales, SPAN
    return weights.groups.view(torch.int32), None, weights.group_size


def arranged(x: torch.Tensor, weights: Packed) -> torch.Tensor:
    """The input, smoothed and in the order of the codes."""
    if isinstance(weights, Nvfp4Linear) or (weights.order is None and weights.smoothing is None):
        return x
    out = x.new_empty((len(x), weights.depth))
    launch(arrange_kernel, (len(x), triton.cdiv(weights.depth, 1024)))(
        out, x, weights.order, weights.smoothing, weights.inputs, weights.depth, 1024, **chained(x.device)
    )
    return out


def unpacked(weights: Packed, dtype: torch.dtype) -> torch.Tensor:
    """A 16-bit copy for one GEMM, which pays where there are so many rows that arithmetic is the limit."""
    out = weights.weight.new_empty((weights.width, weights.depth), dtype=dtype)
    groups, scales, size = _scaling(weights)
    launch(unpack_kernel, (triton.cdiv(weights.depth, 128), triton.cdiv(weights.width, 64)))(
        out, weights.weight, groups, scales, *out.shape, size, 64, out.is_cuda
    )  # fmt: skip
    return out


def linear(x: torch.Tensor, weights: Packed, tiles: Int4Tiles, *, gate: bool = False) -> torch.Tensor:
    """The GEMM, or with `gate` the gated activation of its halves."""
    x, parts = arranged(x, weights), 2 if gate else 1
    # Programs that start early crowd onto the first multiprocessors to come free, a loss if they run long.
    options = chained(x.device) if tiles.slices > 1 else {"CHAINED": False}
    count, width = len(x), weights.width // parts
    out, (groups, scales, size) = x.new_empty((count, width)), _scaling(weights)
    launch(int4_linear_kernel, (triton.cdiv(count, tiles.rows), triton.cdiv(width, tiles.columns // parts)))(
        out, x, weights.weight, groups, scales, weights.bias, count, tiles.ahead,
        width, weights.depth, size, gate, weights.gelu,
        tiles.rows, tiles.columns, tiles.slices, x.is_cuda,
        num_warps=tiles.warps, num_stages=tiles.stages, **options,
    )  # fmt: skip
    return out
