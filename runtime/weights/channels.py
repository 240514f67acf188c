"""FP8 weights with a scale for each output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from llmctl.runtime.weights.fp8 import FP8_MAX, quantize, widen
from llmctl.runtime.weights.linear import Linear

LEAST_PEAK = 1e-12
"""Keeps a row of zeros from being divided by zero."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelLinear(Linear):
    """Without an `input_scale`, the product takes a 16-bit input and rounds each token to FP8 by its peak."""

    scales: torch.Tensor
    """`[out]`, float32."""

    def dense(self) -> torch.Tensor:
        return widen(self.weight) * self.scales[:, None]

    def stacks_with(self, other: Linear) -> bool:
        return isinstance(other, ChannelLinear)

    def stacked(self, parts: Sequence[Self]) -> Self:
        return replace(super().stacked(parts), scales=torch.cat([part.scales for part in parts]))


def quantize_tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values, and the `[tokens, 1]` scales that they are multiples of."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=LEAST_PEAK) / FP8_MAX
    return quantize(x / scales, 1.0), scales
