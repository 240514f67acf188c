"""The decoder's operations in plain PyTorch: what a CPU runs, and what the kernels are checked against."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from llmctl.runtime.models.ops import Norm
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import narrow, scaled
from llmctl.runtime.weights.linear import Linear


def add_norm(
    x: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    scale: float | None,
    sum_gain: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    residual = scaled(residual if x is None else x + residual, sum_gain)
    value = residual.float()
    factor = (
        torch.linalg.vector_norm(value, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
    )
    normed = (value * factor).mul_(weight)
    return narrow(normed, scale, residual.dtype), residual


def swiglu(
    x: torch.Tensor, gains: tuple[float, ...], scale: float | None, gelu: bool = False
) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=1)
    gate = scaled(gate, gains[0])
    active = F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)
    return narrow(active.mul_(scaled(up, gains[1])), scale, x.dtype)


class PlainOps:
    """Rounds to FP8 wherever a GPU would, so that a CPU run predicts a GPU run's accuracy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.state: Mapping[str, torch.Tensor] = {}
        self.fused_norm, self.fused_swiglu = add_norm, swiglu

    def expect(self, successors: Mapping[Linear, torch.Tensor]) -> None:
        """Learn which weights follow each GEMM's own. Only a GPU's kernels have a use for that."""

    def embed(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, self.state["token_ids"])

    def add_norm(
        self, x: torch.Tensor | None, residual: torch.Tensor, norm: Norm, scale: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.fused_norm(x, residual, norm.weight, norm.eps, scale, norm.sum_gain)

    def to_fp8(self, x: torch.Tensor, scale: float) -> torch.Tensor:
        return narrow(x, scale, x.dtype)

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        return linear.gemm(x, self.dtype)

    def gate(self, x: torch.Tensor, gate_up: Linear, scale: float | None) -> torch.Tensor:
        return self.fused_swiglu(x, gate_up.gains, scale, gate_up.gelu)

    def gated_linear(self, x: torch.Tensor, gate_up: Linear, scale: float | None) -> torch.Tensor:
        return self.gate(self.linear(x, gate_up), gate_up, scale)

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return (x.float() / cap).tanh_().mul_(cap).to(x.dtype)

    def plugin(self, plugin: Plugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return plugin(x, self.state, None, others)

    def keep(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def adapted_linear(self, x: torch.Tensor, linear: Linear, adapters: Plugin) -> torch.Tensor:
        y = self.linear(x, linear)
        return adapters(y, self.state, y, [x])

    def adapted_gated_linear(
        self, x: torch.Tensor, gate_up: Linear, adapters: Plugin, scale: float | None
    ) -> torch.Tensor:
        return self.gate(self.adapted_linear(x, gate_up, adapters), gate_up, scale)

    def sampled(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, self.state["sample_rows"])
