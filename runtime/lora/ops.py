"""Adding adapters' terms to the GEMMs that they may target, unknown to the blocks."""

from typing import Any, Generic, cast

import torch

from llmctl.runtime.checkpoint.blocks.base import Gemm
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.kernels.lora_args import MAX_PARTS
from llmctl.runtime.lora.layout import offsets
from llmctl.runtime.models.ops import AdapterOps, Ops, Value
from llmctl.runtime.plugins.lora import Lora
from llmctl.runtime.weights.linear import Linear


def with_adapters(ops: AdapterOps[Value], config: ModelConfig) -> Ops[Value]:
    """The operations of `ops`, with the LoRA plugin after each of those GEMMs."""
    return cast(Ops[Value], _WithAdapters(ops, config))


class _WithAdapters(Generic[Value]):
    def __init__(self, ops: AdapterOps[Value], config: ModelConfig) -> None:
        self._ops, self._sampled = ops, False
        self._targets = {
            f"model.layers.{index}.{key}": (index, offset, layer.gemms[key])
            for index, layer in enumerate(config.layers)
            for key, offset in offsets(layer).items()
        }
        self._plugins: dict[tuple[str, bool], Lora] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: torch.Tensor) -> Value:
        self._sampled = False
        return self._ops.embed(table)

    def sampled(self, x: Value) -> Value:
        self._sampled = True
        return self._ops.sampled(x)

    def linear(self, x: Value, linear: Linear) -> Value:
        if linear.name not in self._targets:
            return self._ops.linear(x, linear)
        return self._ops.adapted_linear(x, linear, self._plugin(linear))

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        if gate_up.name not in self._targets:
            return self._ops.gated_linear(x, gate_up, scale)
        return self._ops.adapted_gated_linear(x, gate_up, self._plugin(gate_up), scale)

    def _plugin(self, linear: Linear) -> Lora:
        if (key := (linear.name, self._sampled)) not in self._plugins:
            self._plugins[key] = _plugin(linear, *self._targets[linear.name], self._sampled)
        return self._plugins[key]


def _plugin(linear: Linear, layer: int, offset: int, gemm: Gemm, sampled: bool) -> Lora:
    if len(gemm.widths) > MAX_PARTS:
        raise ValueError(f"{linear.name} stacks over {MAX_PARTS} matrices, so it can't be adaptable")
    # The sections of one stored matrix have the same gain.
    gains = {name: gain for (name, _), gain in zip(gemm.projections, linear.gains, strict=True)}
    scales = [(linear.input_scale or 1.0) / gain for gain in gains.values()] * MAX_PARTS
    first, second, *_ = *gemm.widths.values(), 0
    return Lora(layer, offset, first, second, scales[0], scales[1], scales[2], int(sampled))
