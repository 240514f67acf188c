"""A matrix product's weights, and how they are read from a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint import formats
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.weights.fp8 import FP8, scaled, widen
from llmctl.runtime.weights.tensors import Tensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Linear:
    """`x @ weight.T * input_scale * weight_scale + bias`, for one projection or several stacked.

    Stacked FP8 projections each have their own weight scale, but a fast product takes only one. The
    product uses the smallest, so that nothing overflows, and whatever reads its output multiplies
    each part by its entry in `gains`. The bias is stored divided by the same gains.
    """

    name: str
    weight: torch.Tensor
    """`[out, in]`: FP8 if there is an `input_scale`."""
    bias: torch.Tensor | None = None
    input_scale: float | None = None
    weight_scale: float = 1.0
    gains: tuple[float, ...] = (1.0,)
    gelu: bool = False
    """For a gate and its partner: the activation is GELU's tanh form, not SiLU."""

    @property
    def scale(self) -> float:
        return (self.input_scale or 1.0) * self.weight_scale

    @property
    def width(self) -> int:
        """The output's."""
        return len(self.weight)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """All that the product reads of the weights, without the bias."""
        return [each for key, each in vars(self).items() if isinstance(each, torch.Tensor) and key != "bias"]

    def dense(self) -> torch.Tensor:
        """The float32 `[out, in]` matrix that these weights stand for, without the gains."""
        return scaled(widen(self.weight), self.weight_scale)

    def for_cpu(self) -> "Linear":
        """A CPU has no narrow products, so it holds the same values in a wide type."""
        return replace(self, weight=widen(self.weight)) if self.weight.dtype == FP8 else self

    def stacks_with(self, other: "Linear") -> bool:
        """Whether one product can compute both."""
        return type(other) is Linear and (other.input_scale is None) == (self.input_scale is None)

    def stacked(self, parts: Sequence[Self]) -> Self:
        """The parts as one product. This is the first of them."""
        least = min(part.weight_scale for part in parts)
        return replace(
            self,
            weight=torch.cat([part.weight for part in parts]),
            input_scale=max(part.input_scale or 0.0 for part in parts) or None,
            weight_scale=least,
            gains=tuple(part.weight_scale / least for part in parts),
        )


def same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def read_linear(
    checkpoint: Checkpoint,
    tensors: Tensors,
    name: str,
    parts: Sequence[Part],
    dtype: torch.dtype,
    *,
    biased: bool,
) -> Linear:
    """Stack the parts. Where a projection's columns are split, its bias goes with the first of them."""
    pieces = [_read_part(checkpoint, tensors, part, dtype) for part in parts]
    if not all(map(pieces[0].stacks_with, pieces[1:])):
        _warn_of_unlike_parts(checkpoint.folder, name.rpartition(".")[2])
        pieces = [Linear(piece.name, piece.dense().to(dtype)) for piece in pieces]
    linear = pieces[0].stacked(pieces) if len(pieces) > 1 else pieces[0]
    bias = None
    if biased and parts[0].columns.start == 0:
        biases = [tensors.read(f"{part.name}.bias", part.shape[:1], (part.rows,)).float() for part in parts]
        bias = torch.cat([part / gain for part, gain in zip(biases, linear.gains, strict=True)]).to(dtype)
    return replace(linear, name=name, bias=bias)


def _read_part(checkpoint: Checkpoint, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear:
    """A format may leave any projection unquantized."""
    storage = checkpoint.storage
    if storage and (quantized := formats.of(storage.method).read(storage, tensors, part, dtype)):
        return quantized
    weight = tensors.read(f"{part.name}.weight", part.shape, (part.rows, part.columns))
    if weight.dtype == FP8 or not weight.is_floating_point():
        kind = "FP8" if weight.dtype == FP8 else "quantized"
        raise InputError(
            f"{checkpoint.folder}: {part.name} is {kind}, but its scales are missing, or no {QUANT_CONFIG} "
            "or quantization_config says so"
        )
    return Linear(part.name, weight.to(dtype))


@cache
def _warn_of_unlike_parts(folder: Path, product: str) -> None:
    logger.warning(
        "%s: the parts of a %s product are not quantized alike, so it runs unquantized", folder, product
    )
