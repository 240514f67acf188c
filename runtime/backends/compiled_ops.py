"""The `torch_compile` option: norms and activations fused by `torch.compile`."""

from functools import cache

import torch
import torch.nn.functional as F

from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.weights.fp8 import FP8, FP8_MAX


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def _add_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, numbers: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    residual = (x + residual) * numbers[2]
    value = residual.float()
    factor = torch.rsqrt(value.square().mean(dim=1, keepdim=True) + numbers[0]) * numbers[1]
    return _cast(value * weight * factor, dtype), residual


def _swiglu(x: torch.Tensor, numbers: torch.Tensor, dtype: torch.dtype, gelu: bool) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=1)
    active = F.gelu(gate * numbers[0], approximate="tanh") if gelu else F.silu(gate * numbers[0])
    return _cast(active * up * numbers[1], dtype)


def compile_ops(ops: PlainOps, device: torch.device) -> None:
    """Rows are dynamic and scales are tensors, so that every layer and step shares the compiled code."""
    norm, activation = torch.compile(_add_norm, dynamic=True), torch.compile(_swiglu, dynamic=True)
    numbers = cache(lambda *values: torch.tensor(values, device=device))

    def add_norm(
        x: torch.Tensor | None,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        scale: float | None,
        sum_gain: float = 1.0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.zeros_like(residual) if x is None else x
        return norm(x, residual, weight, numbers(eps, 1 / (scale or 1), sum_gain), FP8 if scale else x.dtype)

    def swiglu(
        x: torch.Tensor, gains: tuple[float, ...], scale: float | None, gelu: bool = False
    ) -> torch.Tensor:
        return activation(x, numbers(gains[0], gains[1] / (scale or 1)), FP8 if scale else x.dtype, gelu)

    ops.fused_norm, ops.fused_swiglu = add_norm, swiglu
