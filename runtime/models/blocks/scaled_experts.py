"""Gemma 4's experts. Its router and its experts weight the same normed stream in two ways.

The plugin has one input, which is the experts'. So the router's matrix is divided by their norm's weights.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.scaled_experts import GATE_SCALES, INPUT_SCALES
from llmctl.runtime.models.blocks.experts import MixtureOfExperts, stored_experts
from llmctl.runtime.models.ops import Norm
from llmctl.runtime.models.reader import LayerReader

LEAST_WEIGHT = 2.0**-40
"""Stands in for a norm's weight of zero: the experts don't notice it, and the router can undo it."""


@dataclass(frozen=True, eq=False)
class ScaledExperts(MixtureOfExperts):
    @classmethod
    def read(cls, spec: Any, reader: LayerReader) -> Self:
        return cls(replace(super().read(spec, reader).experts, scaled_gates=1))

    @classmethod
    def plugin_weights(cls, spec: Any, reader: LayerReader) -> dict[str, torch.Tensor]:
        inputs, gates = (
            reader.tensor(name, spec.tensors[name]).float() for name in (INPUT_SCALES, GATE_SCALES)
        )
        factors = (
            inputs * spec.hidden_size**-0.5 / _invertible(reader.norm_weight(spec.norm, spec.hidden_size))
        )
        with reader.tensors.kept_open():
            plugin, stored = cls.read(spec, reader).experts, stored_experts(reader)
            router = (stored.router() * factors).to(reader.dtype)
            if not router.isfinite().all():
                raise InputError(
                    f"{reader.full_name(spec.norm)} has weights too small for {reader.dtype}; "
                    "set dtype: bfloat16"
                )
            return plugin.named(router, None, stored.gate_up(), stored.down(), gates)

    def fitted(self, norm: Norm) -> Norm:
        return replace(norm, weight=_invertible(norm.weight))


def _invertible(weight: torch.Tensor) -> torch.Tensor:
    return weight.where(weight.abs() > LEAST_WEIGHT, LEAST_WEIGHT)
