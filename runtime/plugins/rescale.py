"""Multiplying by a constant, and changing between float16 and float32 on the way."""

from dataclasses import dataclass

import torch

from llmctl.runtime.plugins.base import Plugin


@dataclass(frozen=True)
class Rescale(Plugin):
    name = "rescale"

    factor: float

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        torch.mul(x, self.factor, out=out)

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        self.reference(out, x)
