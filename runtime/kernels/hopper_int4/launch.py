"""Launches the kernels."""

from functools import cache

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import constexpr

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.common import room_of
from llmctl.runtime.kernels.hopper_int4.few_rows import few_rows_gemm_kernel
from llmctl.runtime.kernels.hopper_int4.many_rows import many_rows_gemm_kernel
from llmctl.runtime.kernels.hopper_int4.tiles import Constants
from llmctl.runtime.kernels.int4 import arranged
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.read_ahead import ahead
from llmctl.runtime.kernels.tuning.int4 import SLICE, HopperInt4Tiles
from llmctl.runtime.kernels.widening import int4_widening
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.spans import SPAN


def hopper_int4_gemm(
    x: torch.Tensor,
    linear: Int4Linear,
    tiles: HopperInt4Tiles,
    gated: bool,
    following: torch.Tensor | None = None,
) -> torch.Tensor:
    """The GEMM, or the gated activation of its halves. A split depth gives shares, for `shares.summed`."""
    count, depth, parts = len(x), linear.depth, 2 if gated else 1
    width, (total, places, share) = linear.width // parts, tiles.spread(x, linear)
    if (splits := cdiv(depth, share)) > 1:
        out = x.new_empty((splits, count, width), dtype=torch.float32)
    else:
        out = x.new_empty((count, width))
    grid = min(total, places) if tiles.resident > 1 else cdiv(total, cdiv(total, places)), splits
    bias = () if linear.bias is None else (linear.bias,)  # A warpgroup's arguments can't be None.
    sizes = bias, count, width, depth, share, tiles.release
    smoothed = not tiles.input_stages and linear.order is None and linear.smoothing is not None
    steps = 0 if tiles.input_stages else share // (tiles.slices * SLICE)
    constants = _constants(tiles, x.dtype, linear.symmetric, parts, gated and linear.gelu, smoothed, steps)
    if tiles.input_stages:
        x = arranged(x, linear)
        rows = min(room_of(x), cdiv(count, tiles.rows) * tiles.rows)
        source = TensorDescriptor(
            x, [rows, depth], [depth, 1], [tiles.rows, SPAN], NVMMASharedLayout(128, 16, 2)
        )
        launch(many_rows_gemm_kernel, grid)(
            out, source, *_descriptors(linear, 1, parts, tiles.columns // tiles.teams), *sizes, constants,
            num_warps=4, maxnreg=tiles.registers, launch_pdl=True,
        )  # fmt: skip
    else:
        inputs = (x, linear.smoothing) if smoothed else (arranged(x, linear), x)
        launch(few_rows_gemm_kernel, grid)(
            out, *inputs, *_descriptors(linear, tiles.slices, parts, tiles.columns), *sizes,
            *ahead(following, linear.weight, tiles.ahead, grid), constants,
            num_warps=tiles.slices * tiles.teams, maxnreg=tiles.registers, launch_pdl=True,
        )  # fmt: skip
    return out


def _descriptors(
    linear: Int4Linear, slices: int, parts: int, columns: int
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Of the codes as `[slices, parts, outputs, words]`, and of the groups as `[parts, spans, outputs]`."""
    width, outputs, stored, words = (
        linear.width // parts,
        columns // parts,
        linear.weight.shape[1],
        SLICE // 4,
    )
    codes = TensorDescriptor(
        linear.weight, [stored // words, parts, width, words], [words, width * stored, stored, 1],
        [slices, parts, outputs, words], NVMMASharedLayout(128, 16, 4),
    )  # fmt: skip
    groups = TensorDescriptor(
        linear.groups.view(torch.int32), [parts, len(linear.groups), width], [width, linear.width, 1],
        [parts, 2 * slices, outputs], NVMMASharedLayout(0, 32, 3),
    )  # fmt: skip
    return codes, groups


@cache
def _constants(
    tiles: HopperInt4Tiles,
    dtype: torch.dtype,
    symmetric: bool,
    parts: int,
    gelu: bool,
    smoothed: bool,
    steps: int,
) -> Constants:
    boost = 2.0**64 if dtype == torch.bfloat16 else 1.0
    tiniest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    code, gain = int4_widening(dtype, symmetric) if tiles.input_stages else ("", 1 / (tiniest * boost))
    registers = (tiles.registers * (tiles.teams + 1) - 32) // tiles.teams // 8 * 8  # The loaders keep 32.
    values = Constants(
        ROWS=tiles.rows, COLUMNS=tiles.columns, SLICES=tiles.slices, TEAMS=tiles.teams, STAGES=tiles.stages,
        INPUT_STAGES=tiles.input_stages, STEPS=steps, REGISTERS=registers, PARTS=parts, GELU=gelu,
        SMOOTHED=smoothed, WIDEN=code, BOOST=boost, GAIN=gain,
    )  # fmt: skip
    return Constants(*map(constexpr, values))
