"""The weight type of FP8 in 128x128 blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from llmctl.runtime.weights.activations import Activations
from llmctl.runtime.weights.fp8_groups import GROUP, IN_GROUPS, dequantize_blocks
from llmctl.runtime.weights.linear import Linear, matmul


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockLinear(Linear):
    """It takes a 16-bit input, and rounds each 128 values of a token to FP8 by their peak.

    TensorRT has no FP8 GEMM with such scales, so a plan holds these weights in 16 bits.
    """

    scales: torch.Tensor
    """`[out / 128, in / 128]`, float32."""
    first_row: int = 0
    """Where `weight` starts among the rows that `scales` covers. Only the result of `rows` has one."""

    @property
    def activations(self) -> Activations:
        return IN_GROUPS

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return dequantize_blocks(self.weight, self.scales, self.first_row).to(dtype)

    def gemm(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Like a GPU, it rounds to `dtype` only at the end."""
        y = matmul(IN_GROUPS.rounded(x, torch.float32), self.dense())
        return (y if self.bias is None else y + self.bias).to(dtype)

    def rows(self, rows: slice) -> Self:
        return replace(super().rows(rows), first_row=self.first_row + rows.indices(self.width)[0])

    def stacks_with(self, other: Linear) -> bool:
        """A block can't hold rows of two parts."""
        return super().stacks_with(other) and self.width % GROUP == other.width % GROUP == 0

    def stacked(self, parts: Sequence[Self]) -> Self:
        return replace(super().stacked(parts), scales=torch.cat([part.scales for part in parts]))
