"""LoRA: each row of a product's output gains the term of its own adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import widen

MAX_PARTS = 3
SPLIT_ROWS = 4096
"""The workspace has at least this many rows, for the partial sums of a small batch."""


class LoraState(NamedTuple):
    source: torch.Tensor
    """`[tokens, in]`: the product's input."""
    pool: torch.Tensor
    """`[rows, length]`: this layer's rows."""
    owners: torch.Tensor
    """`[tokens]`: each row's adapter. 0 is none."""
    columns: torch.Tensor
    """`[columns, 2]`: a row of the pool, and its adapter. Those in use come first, and the rest are 0."""
    workspace: torch.Tensor


@dataclass(frozen=True)
class Lora(Plugin):
    """Takes the output of a product of up to three parts, then its input."""

    name = "lora"
    in_place = True

    layer: int
    offset: int
    """Where the product starts in a row of the pool."""
    first_width: int
    second_width: int
    """The third part has the rest."""
    first_scale: float
    """Undoes the input's FP8 scale, and the gain that the part's output has yet to get."""
    second_scale: float
    third_scale: float
    sampled: int = 0
    """Whether its rows are the step's `sample_rows`."""

    @property
    def state(self) -> tuple[str, ...]:
        owners = "sampled_owners" if self.sampled else "owners"
        return f"adapters.{self.layer}", owners, "adapter_columns", "adapter_workspace"

    def widths(self, total: int) -> list[int]:
        widths = self.first_width, self.second_width, total - self.first_width - self.second_width
        return [width for width in widths if width]

    @property
    def scales(self) -> tuple[float, float, float]:
        return self.first_scale, self.second_scale, self.third_scale

    def __call__(
        self,
        x: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        out: torch.Tensor | None = None,
        others: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        if "owners" in state:
            return super().__call__(x, state, out, others)
        return x if out is None or out.data_ptr() == x.data_ptr() else out.copy_(x)

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.lora import lora

        lora(self, out, x, LoraState(*state))

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        step, widths = LoraState(*state), self.widths(x.shape[1])
        rows, owners = step.columns[step.columns[:, 1] > 0].unbind(1)
        source, own = widen(step.source), step.owners[:, None] == owners
        sizes = [source.shape[1]] * len(widths) + widths
        factors = step.pool[rows, self.offset : self.offset + sum(sizes)].float().split(sizes, dim=1)
        terms = [
            (source @ a.T * scale).where(own, 0) @ b
            for a, b, scale in zip(factors, factors[len(widths) :], self.scales, strict=False)
        ]
        out.copy_(x.float() + torch.cat(terms, dim=1))
