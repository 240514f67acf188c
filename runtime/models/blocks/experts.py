"""A mixture of experts, which is one plugin. Its weights reach it through the step's state."""

from dataclasses import dataclass
from typing import Self

import torch

from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.models.ops import Ops, Value
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.experts import Experts
from llmctl.runtime.weights.expert_reading import ExpertReader


@dataclass(frozen=True, eq=False)
class MixtureOfExperts(Block):
    experts: Experts

    @classmethod
    def read(cls, spec: ExpertsSpec, reader: LayerReader) -> Self:
        encoding = int(stored_experts(reader).encoding())
        return cls(Experts(reader.index, spec.top_k, int(spec.renormalize), encoding, gelu=int(spec.gelu)))

    @classmethod
    def plugin_weights(cls, spec: ExpertsSpec, reader: LayerReader) -> dict[str, torch.Tensor]:
        with reader.tensors.kept_open():
            plugin, stored = cls.read(spec, reader).experts, stored_experts(reader)
            return plugin.named(stored.router(), None, stored.gate_up(), stored.down())

    @property
    def input_scale(self) -> None:
        """The router needs the unrounded input, so the plugin quantizes it itself."""
        return None

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        return ops.plugin(self.experts, x)


def stored_experts(reader: LayerReader) -> ExpertReader:
    return ExpertReader(reader.checkpoint, reader.tensors, reader.index, reader.dtype)
