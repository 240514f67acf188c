"""Experts beside a shared expert: the two blocks, and a plugin that adds their outputs."""

from dataclasses import dataclass
from typing import Self

import torch

from llmctl.runtime.checkpoint.blocks.shared_expert import SharedExpertSpec
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.models.blocks.experts import MixtureOfExperts
from llmctl.runtime.models.blocks.mlp import Mlp
from llmctl.runtime.models.ops import Ops, Value, as_input
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.gated_sum import GatedSum
from llmctl.runtime.weights.linear import Linear


@dataclass(frozen=True, eq=False)
class SharedExpert(Block):
    gate: Linear
    shared: Mlp
    routed: MixtureOfExperts

    @classmethod
    def read(cls, spec: SharedExpertSpec, reader: LayerReader) -> Self:
        blocks = Mlp.read(spec.shared, reader), MixtureOfExperts.read(spec, reader)
        return cls(reader.linear("shared_gate"), *blocks)

    @classmethod
    def plugin_weights(cls, spec: SharedExpertSpec, reader: LayerReader) -> dict[str, torch.Tensor]:
        return MixtureOfExperts.plugin_weights(spec, reader)

    @property
    def input_scale(self) -> None:
        """The router needs the unrounded input."""
        return None

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        gate = ops.linear(as_input(ops, ops.keep(x), self.gate), self.gate)
        shared = self.shared.forward(ops, as_input(ops, ops.keep(x), self.shared.gate_up))
        return ops.plugin(GatedSum(), self.routed.forward(ops, x), shared, gate)
