"""The `tensorrt` back end: an engine's plans, with the plugins called between them."""

from collections.abc import Mapping

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import (
    EMBEDDING,
    SAMPLE_ROWS,
    TOKEN_IDS,
    Program,
    RunGemm,
    RunPlan,
    RunPlugin,
    inputs_of,
    outputs_of,
)
from llmctl.runtime.backends.gemm_order import gemm_order, successors
from llmctl.runtime.backends.tensorrt.padding import empty, padded_rows, with_bounds
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.plugin import step_state
from llmctl.runtime.backends.torch_backend import ops_for
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins import lora  # noqa: F401  (This registers it. The blocks import the others.)
from llmctl.runtime.plugins.base import PLUGINS, Plugin


class TensorRTBackend:
    """With `pad`, plans that have a GEMM see only the few row counts that TensorRT has compiled kernels for.

    A plan treats each row by itself, so what the padding holds never reaches a real row.
    """

    name = "tensorrt"

    def __init__(self, setup: Setup, program: Program, plans: Plans, *, pad: bool = False) -> None:
        self._steps, self._plans, self._pad, self._device = (
            list(with_bounds(program)),
            plans,
            pad,
            setup.device,
        )
        reader = WeightReader(setup.checkpoint, setup.dtype, setup.device)
        self._plugin_weights = reader.plugin_weights()
        names = {step.weights for step in program.steps if isinstance(step, RunGemm)}
        self.embedding, self._ops = reader.embedding().clone(), ops_for(setup)
        order = gemm_order(reader.model(self.embedding), names) if names else []
        self._gemms = {linear.name: linear for linear in order if linear}
        self._ops.expect(successors(order))
        # The step's own vectors may be slices of a larger buffer, neither aligned nor long enough.
        self._vectors = {
            name: torch.zeros(program.max_rows, dtype=torch.int32, device=setup.device)
            for name in (TOKEN_IDS, SAMPLE_ROWS)
        }
        self._plugins = {
            step.output.name: _plugin(step) for step in program.steps if isinstance(step, RunPlugin)
        }
        self._last_reader = {name: step for step in program.steps for name in inputs_of(step)}
        self._logits = outputs_of(program.steps[-1])[0].name
        self.takes_adapters = program.takes_adapters
        outside = [self.embedding, *self._plugin_weights.values()]
        outside += [tensor for linear in self._gemms.values() for tensor in linear.tensors]
        self.weight_bytes = plans.weight_bytes + sum(tensor.nbytes for tensor in set(outside))

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        state = {**state, **self._plugin_weights}
        with self._plans.stream(), step_state(state):
            return self._run(state)

    def _run(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        tokens, samples, device = len(state[TOKEN_IDS]), len(state[SAMPLE_ROWS]), self._device
        values: dict[str, torch.Tensor] = {}  # Each is freed by leaving this table.

        def take(name: str) -> torch.Tensor:
            return values.pop(name) if self._last_reader[name] is step else values[name]

        def plan_input(name: str, size: int) -> torch.Tensor:
            if name in self._vectors:
                vector, length = self._vectors[name], len(state[name])
                vector[:length].copy_(state[name])
                return vector[: max(size, length) if self._pad else length]
            return self.embedding if name == EMBEDDING else _with_rows(take(name), size)

        for step, sampled, bound in self._steps:
            rows = samples if sampled else tokens
            room = padded_rows(rows, bound) if self._pad else rows
            if isinstance(step, RunPlan):
                size = room if step.has_gemm else rows
                inputs = {name: plan_input(name, size) for name in step.inputs}
                size, room = (samples, samples) if SAMPLE_ROWS in inputs else (size, room)
                outputs = {port.name: empty(port, room, device) for port in step.outputs}
                self._plans.run(step.plan, inputs, {name: y[:size] for name, y in outputs.items()})
                values.update(outputs)
            elif isinstance(step, RunGemm):
                x, linear = take(step.input)[:rows], self._gemms[step.weights]
                values[step.output.name] = (
                    self._ops.gated_linear(x, linear, step.scale)
                    if step.gated
                    else self._ops.linear(x, linear)
                )
            elif isinstance(step, RunPlugin):
                x, plugin = take(step.input), self._plugins[step.output.name]
                out = values[step.output.name] = x if plugin.in_place else empty(step.output, room, device)
                plugin(x[:rows], state, out[:rows], [take(name)[:rows] for name in step.others])
            else:
                out = values[step.output.name] = empty(step.output, room, device)
                source = take(step.input).view(torch.uint8)
                torch.index_select(source, 0, state[SAMPLE_ROWS], out=out[:rows].view(torch.uint8))
        return values[self._logits][:samples]


def _with_rows(value: torch.Tensor, rows: int) -> torch.Tensor:
    """Only the result of one of our GEMMs may lack the room, and is then copied."""
    if len(value) >= rows and value.is_contiguous():
        return value[:rows]
    padded = value.new_empty((rows, value.shape[1]))
    padded[: len(value)] = value
    return padded


def _plugin(step: RunPlugin) -> Plugin:
    if step.plugin not in PLUGINS:
        raise InputError(f"the engine needs the plugin {step.plugin!r}, which is not loaded")
    return PLUGINS[step.plugin](**step.fields)
