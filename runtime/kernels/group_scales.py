"""Rounding activations to FP8 with a scale for each 128 values of a row."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.weights import activations, fp8_groups
from llmctl.runtime.weights.fp8 import FP8

GROUP = tl.constexpr(fp8_groups.GROUP)
LEAST_PEAK = tl.constexpr(activations.LEAST_PEAK)
GROUPS_PER_PROGRAM = 16


@triton.jit
def quantize_rows(values):
    """The FP8 codes and the scales of a float32 tile, each of whose rows is one group."""
    scales = tl.maximum(tl.max(tl.abs(values), axis=1), LEAST_PEAK) / 448.0
    return narrow(values / scales[:, None], tl.float8e4nv), scales


@triton.jit(do_not_specialize=["count", "row_stride", "group_stride"])
def quantize_groups_kernel(
    out,
    scales,
    x,
    count,
    row_stride,
    group_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    ACROSS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    groups = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = (groups % ACROSS * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    at = (groups // ACROSS).to(tl.int64)[:, None] * WIDTH + columns
    inside = (groups < count)[:, None] & (columns < WIDTH)
    await_inputs(CHAINED)
    codes, found = quantize_rows(tl.load(x + at, inside, other=0.0).to(tl.float32))
    tl.store(out + at, codes, inside)
    tl.store(scales + groups // ACROSS * row_stride + groups % ACROSS * group_stride, found, groups < count)


def new_groups(like: torch.Tensor, rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for codes, and for their scales."""
    scales = like.new_empty((rows, triton.cdiv(width, fp8_groups.GROUP)), dtype=torch.float32)
    return like.new_empty((rows, width), dtype=FP8), scales


def quantize_groups(x: torch.Tensor, *, for_cublas: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """cuBLASLt takes the scales in column-major order, and rows in fours. The further rows stay unwritten."""
    rows, width = x.shape
    out, scales = new_groups(x, triton.cdiv(rows, 4) * 4 if for_cublas else rows, width)
    scales, count = scales.view(-1, len(out)).T if for_cublas else scales, rows * scales.shape[1]
    launch(quantize_groups_kernel, (triton.cdiv(count, GROUPS_PER_PROGRAM),))(
        out, scales, x, count, *scales.stride(), width, GROUPS_PER_PROGRAM, **chained(x.device)
    )
    return out, scales
