"""NVFP4: four-bit floats (e2m1), of which each 16 along a row share an FP8 scale, under one float32 scale.

The codes lie as spans.py describes. A kernel moves a code's bits into the bottom of a bfloat16's exponent,
which gives its value times 2**-126, and multiplies that once, by its scale times 2**118. Such a factor is
held as bits 4 to 11 of its bfloat16, which are the only ones that vary. The product is exact, and 256 times
too small, which the float32 scale makes up for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.fp8 import widen
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.spans import SPAN, pairs_to_words, to_codes

GROUP = 16
_SIGNS = 0x8888_8888_8888_8888 - 2**64
_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])


@dataclass(frozen=True, eq=False, kw_only=True)
class Nvfp4Linear(Linear):
    """It is weight-only: the input stays in 16 bits."""

    OUTPUT_AXES: ClassVar[Mapping[str, int]] = {"weight": 0, "groups": 1, "scales": 0}

    groups: torch.Tensor
    """Int64 `[spans, out]`: the scales of the first halves of a span's runs, then of the second halves."""
    scales: torch.Tensor
    """Float32 `[out]`: multiplies the sums."""
    depth: int
    """The width of `x`."""

    @classmethod
    def pack(cls, name: str, pairs: torch.Tensor, group_scales: torch.Tensor, scale: float) -> Self:
        """From a checkpoint's `[out, in / 2]` bytes and their FP8 `[out, in / 16]` scales."""
        factors = widen(group_scales)
        # A held scale has no sign and is never 0, so the codes see to those. A group's codes are 64 bits.
        codes = (pairs.view(torch.int64) ^ (factors < 0) * _SIGNS) * (factors != 0)
        octets = ((factors * 2.0**118).bfloat16().view(torch.int16) >> 4).to(torch.uint8)
        halves = F.pad(octets, (0, -octets.shape[1] % (SPAN // GROUP))).unflatten(1, (-1, 4, 2)).mT
        return cls(
            name,
            pairs_to_words(codes.view(torch.uint8)),
            groups=halves.flatten(1).contiguous().view(torch.int64).T.contiguous(),
            scales=factors.new_full((len(pairs),), 256 * scale),
            depth=2 * pairs.shape[1],
        )

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return (unpack(self.weight, self.groups)[:, : self.depth] * self.scales[:, None]).to(dtype)

    def for_cpu(self) -> Linear:
        return Linear(self.name, self.dense(), self.bias, gains=self.gains, gelu=self.gelu)


def unpack(words: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """The float32 `[..., out, in]` weights before their rows' scales, with zeros up to a whole span."""
    places = torch.tensor([0, 32, 8, 40, 16, 48, 24, 56], device=words.device)
    octets = (groups.mT[..., None] >> places & 255).flatten(-2).short()
    factors = (octets << 4 | 0x7000).view(torch.bfloat16).float() * 2.0**-126
    codes = to_codes(words)
    values = _VALUES.to(words.device).index_select(0, codes.flatten().int()).view(codes.shape)
    return values.unflatten(-1, (-1, GROUP)).mul_(factors[..., None]).flatten(-2)
