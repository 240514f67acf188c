"""What the LoRA kernels take. Imports no Triton, so that the plain reference can take the same."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

MAX_PARTS = 3
SPLIT_ROWS = 4096
"""The workspace has at least this many rows, for the partial sums of a small batch."""


class LoraState(NamedTuple):
    source: torch.Tensor
    """`[tokens, in]`: the GEMM's input."""
    pool: torch.Tensor
    """`[rows, length]`: this layer's rows."""
    owners: torch.Tensor
    """`[tokens]`: each row's adapter. 0 is none."""
    columns: torch.Tensor
    """`[columns, 2]`: a row of the pool, and its adapter. Those in use come first, and the rest are 0."""
    workspace: torch.Tensor


@dataclass(frozen=True)
class LoraParams:
    """Stored plans hold these fields by name, so only add to them, with defaults."""

    offset: int
    """Where the GEMM starts in a row of the pool."""
    first_width: int
    second_width: int
    """The third part has the rest."""
    first_scale: float
    """Undoes the input's FP8 scale, and the gain that the part's output has yet to get."""
    second_scale: float
    third_scale: float

    def widths(self, total: int) -> list[int]:
        widths = self.first_width, self.second_width, total - self.first_width - self.second_width
        return [width for width in widths if width]

    @property
    def scales(self) -> tuple[float, float, float]:
        return self.first_scale, self.second_scale, self.third_scale
