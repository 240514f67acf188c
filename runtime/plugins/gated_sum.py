"""Adding a shared expert's output to that of the routed ones."""

from dataclasses import dataclass

import torch

from llmctl.runtime.plugins.base import Plugin


@dataclass(frozen=True)
class GatedSum(Plugin):
    """Takes `x`, a value `y` of its shape, and a `[tokens, 1]` gate. Gives `x + sigmoid(gate) * y`."""

    name = "gated_sum"
    in_place = True

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.gated_sum import gated_sum

        gated_sum(out, x, *state)

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        y, gate = state
        out.copy_(x.float() + gate.float().sigmoid() * y.float())
