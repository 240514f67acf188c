"""A matrix product's weights, and how they are read from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint import Checkpoint, Part
from llmctl.runtime.fp8 import FP8, widen
from llmctl.runtime.models.tensors import Tensors
from llmctl.runtime.quant_config import QUANT_CONFIG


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
    weights = [tensors.read(f"{part.name}.weight", part.shape, (part.rows, part.columns)) for part in parts]
    quantized = [weight.dtype == FP8 for weight in weights]
    if any(quantized) and checkpoint.algo != "fp8":
        raise InputError(f"{checkpoint.folder}: {name} is FP8, but no {QUANT_CONFIG} says so")
    scales = [
        tensors.scale(f"{part.name}.weight_scale") if fp8 else 1.0
        for part, fp8 in zip(parts, quantized, strict=True)
    ]
    input_scale = None
    if all(quantized):
        input_scale = max(tensors.scale(f"{part.name}.input_scale") for part in parts)
    else:  # Some parts may have been excluded from quantization: then the product is not quantized.
        weights = [
            (widen(weight) * scale if weight.dtype == FP8 else weight).to(dtype)
            for weight, scale in zip(weights, scales, strict=True)
        ]
        scales = [1.0] * len(parts)
    gains = tuple(scale / min(scales) for scale in scales)
    bias = None
    if biased and parts[0].columns.start == 0:
        biases = [tensors.read(f"{part.name}.bias", part.shape[:1], (part.rows,)).float() for part in parts]
        bias = torch.cat([part / gain for part, gain in zip(biases, gains, strict=True)]).to(dtype)
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    return Linear(name, weight, bias, input_scale, min(scales), gains)
