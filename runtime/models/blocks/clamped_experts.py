"""gpt-oss's experts: the same plugin, with its biases and its clamped activation turned on."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from llmctl.runtime.models.blocks.experts import MixtureOfExperts
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.experts import Experts
from llmctl.runtime.weights.interleaved_experts import InterleavedExpertReader


@dataclass(frozen=True, eq=False)
class ClampedExperts(MixtureOfExperts):
    @classmethod
    def read(cls, spec: Any, reader: LayerReader) -> Self:
        encoding = int(_stored(reader).encoding())
        return cls(Experts(reader.index, spec.top_k, encoding=encoding, biased=1, limit=spec.limit))

    @classmethod
    def plugin_weights(cls, spec: Any, reader: LayerReader) -> dict[str, torch.Tensor]:
        plugin, stored = cls.read(spec, reader).experts, _stored(reader)
        return plugin.named(stored.router(), stored.router_bias(), stored.gate_up(), stored.down())


def _stored(reader: LayerReader) -> InterleavedExpertReader:
    return InterleavedExpertReader(reader.checkpoint, reader.tensors, reader.index, reader.dtype)
