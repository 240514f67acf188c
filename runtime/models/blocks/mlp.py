"""The gated MLP: one GEMM for the gate and its partner, and one down."""

from dataclasses import dataclass, replace
from typing import Self

from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.models.blocks.base import Block
from llmctl.runtime.models.ops import Ops, Value
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.weights.linear import Linear


@dataclass(frozen=True, eq=False)
class Mlp(Block):
    gate_up: Linear
    down: Linear

    @classmethod
    def read(cls, spec: MlpSpec, reader: LayerReader) -> Self:
        return cls(replace(reader.linear("gate_up"), gelu=spec.gelu), reader.linear("down"))

    @property
    def input_scale(self) -> float | None:
        return self.gate_up.input_scale

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        return ops.linear(ops.gated_linear(x, self.gate_up, self.down.input_scale), self.down)
