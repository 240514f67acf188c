"""The `tensorrt` back end: an engine's plans, with the plugins called between them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import (
    EMBEDDING,
    LOGITS,
    SAMPLE_ROWS,
    TOKEN_IDS,
    Port,
    Program,
    RunPlan,
    RunPlugin,
    SelectRows,
    Step,
)
from llmctl.runtime.backends.tensorrt.plugin import step_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins import lora  # noqa: F401  (This registers it. The blocks import the others.)
from llmctl.runtime.plugins.base import PLUGINS, Plugin


class PlanRunner(Protocol):
    weight_bytes: int

    def stream(self) -> AbstractContextManager[None]: ...

    def run(self, plan: str, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]) -> None:
        """Fill `outputs`. Every tensor is contiguous, and starts where its allocation does."""

    def save_kernels(self) -> None: ...


def padded_rows(rows: int, max_rows: int) -> int:
    """The next of a few sizes: powers of two, and above 256 also the sizes half way between them."""
    size = 1 << (rows - 1).bit_length()
    if size > 256 and rows <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, max_rows)


class TensorRTBackend:
    """With `pad`, plans see only a few row counts, for each of which TensorRT can afford its own kernels.

    A plan treats each row by itself, so what the padding holds never reaches a real row.
    """

    name = "tensorrt"

    def __init__(self, setup: Setup, program: Program, plans: PlanRunner, *, pad: bool = False) -> None:
        self._program, self._plans, self._pad, self._device = program, plans, pad, setup.device
        reader = WeightReader(setup.checkpoint, setup.dtype, setup.device)
        self._plugin_weights = reader.plugin_weights()
        self._embedding = reader.embedding().clone()
        # The step's own vectors may be slices of a larger buffer, neither aligned nor long enough.
        self._vectors = {
            name: torch.zeros(program.max_rows, dtype=torch.int32, device=setup.device)
            for name in (TOKEN_IDS, SAMPLE_ROWS)
        }
        self._plugins = {
            step.output.name: _plugin(step) for step in program.steps if isinstance(step, RunPlugin)
        }
        self._last_reader = {name: step for step in program.steps for name in _inputs(step)}
        self.takes_adapters = program.takes_adapters
        self._limits = setup.limits
        outside = self._embedding, *self._plugin_weights.values()
        self.weight_bytes = plans.weight_bytes + sum(tensor.nbytes for tensor in outside)

    def warm_up(self) -> None:
        """Run each plan alone at every size that has kernels of its own, and keep those for later starts."""
        limits, most = self._limits, self._limits.max_num_tokens
        ports: dict[str, Port] = {}
        for step in self._program.steps:
            ports |= {
                port.name: port for port in (step.outputs if isinstance(step, RunPlan) else [step.output])
            }
            if isinstance(step, SelectRows):
                most = min(limits.max_batch_size + limits.max_scored_rows, self._program.max_rows)
            if not isinstance(step, RunPlan) or SAMPLE_ROWS in step.inputs:
                continue
            for rows in sorted(set(map(self._padded, range(1, most + 1)))) if self._pad else [1]:
                given = {EMBEDDING: self._embedding, TOKEN_IDS: self._vectors[TOKEN_IDS][:rows]}
                inputs = {
                    name: given[name] if name in given else self._empty(ports[name], rows)
                    for name in step.inputs
                }
                with self._plans.stream():
                    self._plans.run(
                        step.plan, inputs, {port.name: self._empty(port, rows) for port in step.outputs}
                    )
        self._plans.save_kernels()

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        state = {**state, **self._plugin_weights}
        with self._plans.stream(), step_state(state):
            return self._run(state)

    def _run(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        rows, sample_rows = len(state[TOKEN_IDS]), state[SAMPLE_ROWS]
        values: dict[str, torch.Tensor] = {}  # Each is freed by leaving this table.

        def take(name: str) -> torch.Tensor:
            if name in self._vectors:
                vector, length = self._vectors[name], len(state[name])
                vector[:length].copy_(state[name])
                return vector[: self._padded(length)]
            if name == EMBEDDING:
                return self._embedding
            return values.pop(name) if self._last_reader[name] is step else values[name]

        for step in self._program.steps:
            if isinstance(step, RunPlan):
                inputs = {name: take(name) for name in step.inputs}
                rows = len(sample_rows) if SAMPLE_ROWS in inputs else rows
                outputs = {port.name: self._empty(port, rows) for port in step.outputs}
                self._plans.run(step.plan, inputs, outputs)
                values.update(outputs)
            elif isinstance(step, RunPlugin):
                x, plugin = take(step.input), self._plugins[step.output.name]
                out = values[step.output.name] = x if plugin.in_place else self._empty(step.output, rows)
                plugin(x[:rows], state, out[:rows], [take(name)[:rows] for name in step.others])
            else:
                rows = len(sample_rows)
                out = values[step.output.name] = self._empty(step.output, rows)
                source = take(step.input).view(torch.uint8)
                torch.index_select(source, 0, sample_rows, out=out[:rows].view(torch.uint8))
        return values[LOGITS][:rows]

    def _padded(self, rows: int) -> int:
        return padded_rows(rows, self._program.max_rows) if self._pad else rows

    def _empty(self, port: Port, rows: int) -> torch.Tensor:
        shape = (self._padded(rows), port.width)
        return torch.empty(shape, dtype=getattr(torch, port.dtype), device=self._device)


def _inputs(step: Step) -> list[str]:
    if isinstance(step, RunPlan):
        return step.inputs
    return [step.input, *step.others] if isinstance(step, RunPlugin) else [step.input]


def _plugin(step: RunPlugin) -> Plugin:
    if step.plugin not in PLUGINS:
        raise InputError(f"the engine needs the plugin {step.plugin!r}, which is not loaded")
    return PLUGINS[step.plugin](**step.fields)
