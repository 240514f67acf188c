"""The decoder cut at each plugin, for a TensorRT that has no plugin layer."""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import count
from weakref import WeakKeyDictionary

import torch

from llmctl.builder.dense import TOKENS, DenseOps
from llmctl.builder.graph import Graph, Value
from llmctl.runtime.artifact.program import LOGITS, RunPlan, RunPlugin, SelectRows, Step
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.lora.ops import with_adapters
from llmctl.runtime.models.decoder import Model, decode
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear


class SegmentOps(DenseOps):
    """Hands each segment to `emit` as soon as it is whole, and then lets go of its weights.

    A value is used once unless it is marked with `keep`, so what must cross a cut is what the decoder
    holds and has not used up.
    """

    def __init__(self, dtype: torch.dtype, emit: Callable[[Graph], None]) -> None:
        self._graphs = (Graph(f"segment_{index:03}") for index in count())
        super().__init__(next(self._graphs), dtype)
        self._emit = emit
        self._steps: list[Step] = []
        self._numbers = count()
        self._unused: WeakKeyDictionary[Value, str] = WeakKeyDictionary()
        """The current segment's values, with their names inside it."""
        self._kept: set[str] = set()
        self._published: set[str] = set()
        """The values that an earlier step gave."""

    def record(self, model: Model, adapted: ModelConfig | None = None) -> list[Step]:
        """With `adapted`, the model's config, the plans take adapters."""
        logits = decode(with_adapters(self, adapted) if adapted else self, model)
        output = replace(logits, name=LOGITS)
        self._unused[output] = self._unused.pop(logits)
        self._cut()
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

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        self._cut()
        y, (first, *rest) = self._new_value(*plugin.output(x.width, x.dtype)), map(self._input, (x, *others))
        self._published.add(y.name)
        self._steps.append(
            RunPlugin(plugin=plugin.name, fields=asdict(plugin), input=first, others=rest, output=y.port())
        )
        return y

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        return self.plugin(adapters, self.linear(self.keep(x), linear), x)

    def sampled(self, x: Value) -> Value:
        self._cut()
        y = self._new_value(x.width, x.dtype)
        self._published.add(y.name)
        self._steps.append(SelectRows(input=self._input(x), output=y.port()))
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
        self._steps.append(RunPlan(plan=f"{graph.name}.plan", inputs=list(graph.inputs), outputs=outputs))
        self.graph = next(self._graphs)
        self._published.update(port.name for port in outputs)
        self._unused.clear()
        self._emit(graph)
