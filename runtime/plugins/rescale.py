"""Multiplying by a constant."""

from dataclasses import dataclass

import torch

from llmctl.runtime.plugins.base import Plugin

TYPES = {16: torch.float16, 32: torch.float32}


@dataclass(frozen=True)
class Rescale(Plugin):
    name = "llmctl_rescale"  # Users may have a plugin named `rescale` already.

    factor: float
    output_bits: int = 0
    """16 for a float16 output, 32 for a float32 one, or 0 for the input's type."""

    def output(self, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return width, TYPES.get(self.output_bits, dtype)

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        """Multiplies in the wider of the two types, so that nothing overflows on the way."""
        torch.mul(out.copy_(x) if out.itemsize > x.itemsize else x, self.factor, out=out)

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        self.reference(out, x)


def at_true_scale(plugins: tuple[Plugin, ...], scale: float, dtype: torch.dtype) -> tuple[Plugin, ...]:
    """The plugins, made to see true values where the model holds them divided by `scale`.

    True values may exceed the range of float16, so there the plugins work in float32.
    """
    if not plugins or scale == 1:
        return plugins
    wide, narrow = (32, 16) if dtype == torch.float16 else (0, 0)
    return Rescale(scale, wide), *plugins, Rescale(1 / scale, narrow)
