"""How a weight type's GEMM runs on a GPU."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import torch

from llmctl.runtime.kernels.lora import Gate
from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.weights.linear import Linear

Weights = TypeVar("Weights", bound=Linear)


class GpuGemm(Generic[Weights]):
    """This class itself serves the types without kernels. A subclass overrides what it can do faster.

    The two fused forms may return None for any call, and the back end then runs `plain` and a second kernel.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.successors: Mapping[Linear, torch.Tensor] = {}
        """The weights that follow a GEMM's own, which its kernel may start to fetch."""

    def plain(self, x: torch.Tensor, linear: Weights) -> torch.Tensor:
        """The GEMM with its bias. A kernel that splits the depth may return shares: see shares.py."""
        return linear.gemm(x, self.dtype)

    def gated(self, x: torch.Tensor, gate_up: Weights, scale: float | None) -> torch.Tensor | None:
        """The gated activation of the GEMM's two halves, in FP8 if there is a `scale`."""
        return None

    def adapted(
        self, linear: Weights, op: LoraParams, step: LoraState, dtype: torch.dtype, gate: Gate | None
    ) -> torch.Tensor | None:
        """The GEMM of `step.source` plus the adapters' terms, in `dtype`. With a `gate`, its activation."""
        return None
