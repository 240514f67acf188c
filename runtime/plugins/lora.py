"""LoRA: each row of a GEMM's output gains the term of its own adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.fp8 import widen


@dataclass(frozen=True)
class Lora(LoraParams, LayerPlugin):
    """Takes the output of a GEMM of up to three parts, then its input."""

    name = "lora"
    in_place = True

    sampled: int = 0
    """Whether its rows are the step's `sample_rows`."""

    @property
    def state(self) -> tuple[str, ...]:
        owners = "sampled_owners" if self.sampled else "owners"
        return f"adapters.{self.layer}", owners, "adapter_columns", "adapter_workspace"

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
