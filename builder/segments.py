"""The decoder cut at each plugin, for a TensorRT that has no plugin layer."""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import count
from weakref import WeakKeyDictionary

import torch

from llmctl.builder.dense import TOKENS, DenseOps
from llmctl.builder.graph import Graph, Value
from llmctl.runtime.artifact.program import LOGITS, RunPlan, RunPlugin, SelectRows, Step
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.weights import Model
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear


class SegmentOps(DenseOps):
    """Hands each segment to `emit` as soon as it is whole, and then lets go of its weights.

    The decoder uses each value at most once, so what must cross a cut is what it holds and has not used.
    """

    def __init__(self, dtype: torch.dtype, emit: Callable[[Graph], None]) -> None:
        self._graphs = (Graph(f"segment_{index:03}") for index in count())
        super().__init__(next(self._graphs), dtype)
        self._emit = emit
        self._steps: list[Step] = []
        self._numbers = count()
        self._unused: WeakKeyDictionary[Value, str] = WeakKeyDictionary()
        """The current segment's values, with their names inside it."""

    def record(self, model: Model) -> list[Step]:
        logits = decode(self, model)
        output = replace(logits, name=LOGITS)
        self._unused[output] = self._unused.pop(logits)
        self._cut()
        return self._steps

    def take(self, x: Value) -> str:
        if x in self._unused:
            return self._unused.pop(x)
        self.graph.inputs[x.name] = (x.dtype, [TOKENS, x.width])
        return x.name

    def give(self, name: str, width: int, dtype: torch.dtype) -> Value:
        value = self._new_value(width, dtype)
        self._unused[value] = name
        return value

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        self._cut()
        y, names = self._new_value(*plugin.output(x.width, x.dtype)), [other.name for other in others]
        self._steps.append(
            RunPlugin(plugin=plugin.name, fields=asdict(plugin), input=x.name, others=names, output=y.port())
        )
        return y

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        made_here = self._unused.get(x)
        y = self.linear(x, linear)
        if made_here:  # The one value that is used twice.
            self._unused[x] = made_here
        return self.plugin(adapters, y, x)

    def sampled(self, x: Value) -> Value:
        self._cut()
        y = self._new_value(x.width, x.dtype)
        self._steps.append(SelectRows(input=x.name, output=y.port()))
        return y

    def _new_value(self, width: int, dtype: torch.dtype) -> Value:
        return Value(f"value_{next(self._numbers)}", width, dtype)

    def _cut(self) -> None:
        graph = self.graph
        if not graph.nodes:
            return
        for value, name in self._unused.items():
            if name in graph.inputs:  # It only passes through, but an output must be some node's.
                name = graph.node("Identity", name)
            graph.output(value.name, name, value.dtype, [TOKENS, value.width])
        outputs = [value.port() for value in self._unused]
        self._steps.append(RunPlan(plan=f"{graph.name}.plan", inputs=list(graph.inputs), outputs=outputs))
        self.graph = next(self._graphs)
        self._unused.clear()
        self._emit(graph)
