"""The decoder's dense operations, recorded as ONNX with explicit FP8 Q/DQ."""

from abc import ABC, abstractmethod

import torch

from llmctl.builder.graph import Graph, Value
from llmctl.runtime.artifact.program import EMBEDDING, TOKEN_IDS
from llmctl.runtime.models.ops import Norm
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear

FLOAT = torch.float32
TOKENS = "tokens"


class DenseOps(ABC):
    """Rounds where the `torch` back end does: norms, activations and scales are float32 in every plan.

    16-bit scales would be no faster, and would raise the error by more than half. Stacked projections stay
    one `Gemm` on `[out, in]` weights, since TensorRT takes up to three times as long over separate or
    transposed ones. `tools/segments.py` times these alternatives.
    """

    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        self.graph, self.dtype = graph, dtype
        self._table: torch.Tensor | None = None

    def take(self, x: Value) -> str:
        """The name under which the graph reads a value."""
        return x.name

    def give(self, name: str, width: int, dtype: torch.dtype) -> Value:
        """An operation's result."""
        return Value(name, width, dtype)

    def embed(self, table: torch.Tensor) -> Value:
        self._table = table
        self.graph.inputs[TOKEN_IDS] = (torch.int32, [TOKENS])
        return self.give(self.graph.node("Gather", self.matrix(table), TOKEN_IDS), table.shape[1], self.dtype)

    def add_norm(
        self, x: Value | None, residual: Value, norm: Norm, scale: float | None
    ) -> tuple[Value, Value]:
        graph, width = self.graph, residual.width
        total = self.take(residual) if x is None else graph.node("Add", self.take(x), self.take(residual))
        wide = graph.cast(total, self.dtype, FLOAT)
        if norm.sum_gain != 1:
            wide = graph.node("Mul", wide, graph.scalar(norm.sum_gain))
            total = graph.cast(wide, FLOAT, self.dtype)
        mean = graph.node("ReduceMean", graph.node("Mul", wide, wide), graph.node("Constant", value_ints=[1]))
        inverse = graph.node(
            "Reciprocal", graph.node("Sqrt", graph.node("Add", mean, graph.scalar(norm.eps)))
        )
        normed = graph.node("Mul", graph.node("Mul", wide, inverse), graph.weight(norm.weight.float()))
        return self.narrow(normed, width, scale), self.give(total, width, self.dtype)

    def to_fp8(self, x: Value, scale: float) -> Value:
        return self.narrow(self.graph.cast(self.take(x), self.dtype, FLOAT), x.width, scale)

    def linear(self, x: Value, linear: Linear) -> Value:
        return self.give(self.gemm(self.take(x), linear), linear.width, self.dtype)

    def soft_cap(self, x: Value, cap: float) -> Value:
        graph = self.graph
        scaled = graph.node("Mul", graph.cast(self.take(x), self.dtype, FLOAT), graph.scalar(1 / cap))
        return self.narrow(graph.node("Mul", graph.node("Tanh", scaled), graph.scalar(cap)), x.width, None)

    @abstractmethod
    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value: ...

    def adapted_gated_linear(self, x: Value, gate_up: Linear, adapters: Plugin, scale: float | None) -> Value:
        return self.gate(self.adapted_linear(x, gate_up, adapters), gate_up, scale)

    def gate(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        return self._gated(self._split(self.take(x)), gate_up, scale)

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        return self._gated(self.halves(self.take(x), gate_up), gate_up, scale)

    def halves(self, x: str, gate_up: Linear) -> list[str]:
        return self._split(self.gemm(x, gate_up))

    def _split(self, x: str) -> list[str]:
        return self.graph.multi_node("Split", [x], 2, axis=1, num_outputs=2)

    def _gated(self, halves: list[str], gate_up: Linear, scale: float | None) -> Value:
        graph = self.graph
        gate, up = (
            graph.node("Mul", graph.cast(half, self.dtype, FLOAT), graph.scalar(gain))
            for half, gain in zip(halves, gate_up.gains, strict=True)
        )
        if gate_up.gelu:
            active = graph.node("Gelu", gate, approximate="tanh")
        else:
            active = graph.node("Mul", gate, graph.node("Sigmoid", gate))
        gated = graph.node("Mul", active, up)
        return self.narrow(gated, gate_up.width // 2, scale)

    def gemm(self, x: str, linear: Linear) -> str:
        y = linear.onnx(self, x)
        return y if linear.bias is None else self.graph.node("Add", y, self.graph.weight(linear.bias))

    def quantize(self, wide: str, scale: float) -> str:
        return self.graph.node("QuantizeLinear", wide, self.graph.scalar(scale), self.graph.scalar(0, FP8))

    def dequantize(self, x: str, scale: float) -> str:
        """TensorRT folds this into an FP8 GEMM. The cast sets that GEMM's output type, at no cost.

        Casting the GEMM's result instead is slower.
        """
        return self.graph.cast(
            self.graph.node("DequantizeLinear", x, self.graph.scalar(scale)), FLOAT, self.dtype
        )

    def narrow(self, wide: str, width: int, scale: float | None) -> Value:
        """A float32 tensor as the next GEMM takes it."""
        graph = self.graph
        if scale is None:
            return self.give(graph.cast(wide, FLOAT, self.dtype), width, self.dtype)
        return self.give(self.quantize(wide, scale), width, FP8)

    def matrix(self, tensor: torch.Tensor) -> str:
        if tensor is not self._table:
            return self.graph.weight(tensor)
        self.graph.inputs[EMBEDDING] = (tensor.dtype, list(tensor.shape))
        return EMBEDDING
