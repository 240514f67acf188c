"""The `tensorrt` back end: an engine's plans, with the plugins called between them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.base import Setup
from llmctl.runtime.backends.tensorrt_plugin import step_state
from llmctl.runtime.models.tensors import open_tensors
from llmctl.runtime.plugins import paged_attention  # noqa: F401  (Importing it registers it.)
from llmctl.runtime.plugins.base import PLUGINS, Plugin
from llmctl.runtime.program import (
    EMBEDDING,
    LOGITS,
    SAMPLE_ROWS,
    TOKEN_IDS,
    Port,
    Program,
    RunPlan,
    RunPlugin,
)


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
        config = setup.checkpoint.config
        table = open_tensors(setup.checkpoint, setup.device).read(
            "model.embed_tokens.weight", (config.vocab_size, config.hidden_size)
        )
        self._embedding = table.to(setup.dtype, copy=True)
        # The step's own vectors may be slices of a larger buffer, neither aligned nor long enough.
        self._vectors = {
            name: torch.zeros(program.max_rows, dtype=torch.int32, device=setup.device)
            for name in (TOKEN_IDS, SAMPLE_ROWS)
        }
        self._plugins = {
            step.output.name: _plugin(step) for step in program.steps if isinstance(step, RunPlugin)
        }
        self._seen: set[tuple[int, int]] = set()
        self.weight_bytes = plans.weight_bytes + self._embedding.nbytes

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        with self._plans.stream(), step_state(state):
            logits = self._run(state)
        sizes = (self._padded(len(state[TOKEN_IDS])), self._padded(len(logits)))
        if (self._pad or not self._seen) and sizes not in self._seen:
            self._seen.add(sizes)
            self._plans.save_kernels()
        return logits

    def _run(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        rows, sample_rows = len(state[TOKEN_IDS]), state[SAMPLE_ROWS]
        values: dict[str, torch.Tensor] = {}  # Each is used once, and is freed by leaving this table.

        def take(name: str) -> torch.Tensor:
            if name in self._vectors:
                vector, length = self._vectors[name], len(state[name])
                vector[:length].copy_(state[name])
                return vector[: self._padded(length)]
            return self._embedding if name == EMBEDDING else values.pop(name)

        for step in self._program.steps:
            if isinstance(step, RunPlan):
                inputs = {name: take(name) for name in step.inputs}
                rows = len(sample_rows) if SAMPLE_ROWS in inputs else rows
                outputs = {port.name: self._empty(port, rows) for port in step.outputs}
                self._plans.run(step.plan, inputs, outputs)
                values.update(outputs)
            elif isinstance(step, RunPlugin):
                out = values[step.output.name] = self._empty(step.output, rows)
                self._plugins[step.output.name](values.pop(step.input)[:rows], state, out[:rows])
            else:
                rows = len(sample_rows)
                out = values[step.output.name] = self._empty(step.output, rows)
                source = values.pop(step.input).view(torch.uint8)
                torch.index_select(source, 0, sample_rows, out=out[:rows].view(torch.uint8))
        return values[LOGITS][:rows]

    def _padded(self, rows: int) -> int:
        return padded_rows(rows, self._program.max_rows) if self._pad else rows

    def _empty(self, port: Port, rows: int) -> torch.Tensor:
        shape = (self._padded(rows), port.width)
        return torch.empty(shape, dtype=getattr(torch, port.dtype), device=self._device)


def _plugin(step: RunPlugin) -> Plugin:
    if step.plugin not in PLUGINS:
        raise InputError(f"the engine needs the plugin {step.plugin!r}, which is not loaded")
    return PLUGINS[step.plugin](**step.fields)
