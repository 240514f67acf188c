"""Residual add, RMS norm and quantization in one pass."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow, new_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.shares import load_sum
from llmctl.runtime.weights.fp8 import FP8


@triton.jit
def add_norm_kernel(
    out, x, residual, weight, eps, inverse_scale, sum_gain,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SHARES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    total = tl.load(residual + at, inside, other=0.0)
    if x is not None or sum_gain is not None:
        wide = total.to(tl.float32)
        if x is not None:
            term = load_sum(x + at, inside, tl.num_programs(0) * WIDTH, SHARES)
            wide += (term.to(total.dtype) if SHARES > 1 else term).to(tl.float32)
        total = (wide if sum_gain is None else wide * sum_gain).to(total.dtype)
        tl.store(residual + at, total, inside)
    value = total.to(tl.float32)
    factor = tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * inverse_scale
    tl.store(out + at, narrow(value * gain * factor, out.dtype.element_ty), inside)


def add_norm(
    x: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scale: float | None,
    sum_gain: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Adds `x`, which may be in shares, to `residual` in place, and multiplies that sum by `sum_gain`."""
    rows, width = residual.shape
    out = new_rows(residual, width, FP8 if scale else residual.dtype)
    block = triton.next_power_of_2(width)
    shares = len(x) if x is not None and x.dim() == 3 else 1
    warps = min(16, max(1, block // (256 if shares == 2 else 512)))
    launch(add_norm_kernel, (rows,))(
        out, x, residual, weight, eps, 1 / (scale or 1), None if sum_gain == 1 else sum_gain, width, block,
        shares, num_warps=warps, **chained(out.device),
    )  # fmt: skip
    return out, residual
