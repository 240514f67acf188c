"""The decoder cut at each plugin, for a TensorRT that has no plugin layer."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from weakref import WeakKeyDictionary

import torch

from llmctl.builder.dense import TOKENS, DenseOps
from llmctl.builder.graph import Graph, Value
from llmctl.builder.plugin_choice import PluginChoice
from llmctl.runtime.artifact.program import RunGemm, RunPlan, RunPlugin, SelectRows, Step, outputs_of
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.lora.ops import with_adapters
from llmctl.runtime.models.decoder import Model, decode
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear


class SegmentOps(DenseOps):
    """Hands each segment to `emit` as soon as it is whole, and then lets go of its weights.

    A value is used once unless it is marked with `keep`, so what must cross a cut is what the decoder
    holds and has not used up.
    """

    def __init__(
        self, dtype: torch.dtype, emit: Callable[[Graph], None], choice: PluginChoice | None = None
    ) -> None:
        self._graphs = (Graph(f"segment_{index:03}") for index in count())
        super().__init__(next(self._graphs), dtype)
        self._emit, self._choice = emit, choice or PluginChoice()
        self._steps: list[Step] = []
        self._numbers = count()
        self._unused: WeakKeyDictionary[Value, str] = WeakKeyDictionary()
        """The current segment's values, with their names inside it."""
        self._kept: set[str] = set()
        self._published: set[str] = set()
        """The values that an earlier step gave."""
        self.is_sampled = False
        """Whether only the rows that get logits are left."""

    def record(self, model: Model, adapted: ModelConfig | None = None) -> list[Step]:
        """With `adapted`, the model's config, the plans take adapters."""
        logits = decode(with_adapters(self, adapted) if adapted else self, model)
        self._cut()
        assert [port.name for port in outputs_of(self._steps[-1])] == [logits.name]
        return self._steps

    def take(self, x: Value) -> str:
        kept = x.name in self._kept
        self._kept.discard(x.name)
        if x in self._unused:
            return self._unused[x] if kept else self._unused.pop(x)
        self.graph.inputs[self._input(x)] = (x.dtype, [TOKENS, x.width])
        return x.name

    def keep(self, x: Value) -> Value:
        self._kept.add(x.name)
        return x

    def give(self, name: str, width: int, dtype: torch.dtype) -> Value:
        value = self._new_value(width, dtype)
        self._unused[value] = name
        return value

    def linear(self, x: Value, linear: Linear) -> Value:
        if not self._choice.takes(linear, gated=False):
            return super().linear(x, linear)
        y = self._outside_plans(linear.width, self.dtype)
        self._steps.append(RunGemm(weights=linear.name, input=self._input(x), output=y.port()))
        return y

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        if not self._choice.takes(gate_up, gated=True):
            return super().gated_linear(x, gate_up, scale)
        y = self._outside_plans(gate_up.width // 2, FP8 if scale else self.dtype)
        self._steps.append(
            RunGemm(weights=gate_up.name, gated=True, scale=scale, input=self._input(x), output=y.port())
        )
        return y

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        y = self._outside_plans(*plugin.output(x.width, x.dtype))
        first, *rest = map(self._input, (x, *others))
        self._steps.append(
            RunPlugin(plugin=plugin.name, fields=asdict(plugin), input=first, others=rest, output=y.port())
        )
        return y

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        return self.plugin(adapters, self.linear(self.keep(x), linear), x)

    def sampled(self, x: Value) -> Value:
        y = self._outside_plans(x.width, x.dtype)
        self._steps.append(SelectRows(input=self._input(x), output=y.port()))
        self.is_sampled = True
        return y

    def _outside_plans(self, width: int, dtype: torch.dtype) -> Value:
        """Ends the segment, and names the output of the step that follows it."""
        self._cut()
        y = self._new_value(width, dtype)
        self._published.add(y.name)
        return y

    def _input(self, x: Value) -> str:
        if x.name not in self._published:
            raise ValueError(f"{x.name} is used twice; pass `ops.keep(x)` to all uses but the last")
        return x.name

    def _new_value(self, width: int, dtype: torch.dtype) -> Value:
        return Value(f"value_{next(self._numbers)}", width, dtype)

    def _cut(self) -> None:
        graph = self.graph
        if not graph.nodes:
            return
        names: dict[str, Value] = {}
        for value, name in self._unused.items():  # Each output must be made by a node, and by its own.
            names[graph.node("Identity", name) if name in graph.inputs or name in names else name] = value
        for name, value in names.items():
            graph.output(value.name, name, value.dtype, [TOKENS, value.width])
        outputs = [value.port() for value in self._unused]
        has_gemm = any(node.op_type in ("Gemm", "MatMul") for node in graph.nodes)
        self._steps.append(
            RunPlan(plan=f"{graph.name}.plan", inputs=list(graph.inputs), outputs=outputs, has_gemm=has_gemm)
        )
        self.graph = next(self._graphs)
        self._published.update(port.name for port in outputs)
        self._unused.clear()
        self._emit(graph)
