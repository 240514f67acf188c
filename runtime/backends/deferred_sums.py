"""Leaving the sum of a split GEMM's shares to the norm that follows it, which saves a kernel."""

from collections.abc import Callable
from typing import Any, cast

import torch

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.kernels.shares import summed
from llmctl.runtime.models.ops import Norm, Ops
from llmctl.runtime.weights.linear import Linear


def with_deferred_sums(ops: PlainOps, head: Linear) -> Ops[torch.Tensor]:
    """Operations whose values may be in shares. The logits never are."""
    assert isinstance(ops, GpuOps)
    return cast(Ops[torch.Tensor], _DeferredSums(ops, head))


class _DeferredSums:
    def __init__(self, ops: GpuOps, head: Linear) -> None:
        self._ops, self._head = ops, head

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: getattr(self._ops, name)(*map(self._whole, arguments))

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        gemm = self._ops.linear if linear is self._head else self._ops.linear_in_shares
        return gemm(self._whole(x), linear)

    def add_norm(
        self, x: torch.Tensor | None, residual: torch.Tensor, norm: Norm, scale: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._ops.add_norm(x, self._whole(residual), norm, scale)

    def _whole(self, value: Any) -> Any:
        return summed(value, self._ops.dtype) if isinstance(value, torch.Tensor) else value
