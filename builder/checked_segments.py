"""Recording segments while the CPU computes what each of them should give."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from llmctl.builder.graph import Graph, Value
from llmctl.builder.plugin_choice import PluginChoice
from llmctl.builder.reference import MARGIN, TEXTS, THREADS, TOKENS_EACH, TwinOps, probe_prompts
from llmctl.builder.segments import SegmentOps
from llmctl.runtime.artifact.program import EMBEDDING, TOKEN_IDS
from llmctl.runtime.backends.tensorrt.checks import Checks, row_errors
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.models.ops import Norm
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.all_reduce import AllReduce
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear

LIMITS = Limits(2 * len(TEXTS), 2 * len(TEXTS) * TOKENS_EACH, TOKENS_EACH, 16)
"""Of the CPU's step. The engine's own don't matter, since a plan can take the rows in turns."""
FLOOR = 0.002


class CheckedSegments(SegmentOps):
    """Each value also has a tensor, whose second half is the first with noise.

    Both halves enter a segment equal, so their distance at its end is what rounding can do in that one plan.
    Noise never builds up over the layers, which is what makes these bounds tight.
    """

    def __init__(self, twin: TwinOps, emit: Callable[[Graph], None], choice: PluginChoice) -> None:
        def keep_references(graph: Graph) -> None:
            self._keep_references(graph)
            emit(graph)

        super().__init__(twin.dtype, keep_references, choice)
        self.checks, self._twin = Checks(), twin
        self._tensors = {TOKEN_IDS: twin.state[TOKEN_IDS]}

    def embed(self, table: torch.Tensor) -> Value:
        return self._known(super().embed(table), self._twin.embed(table))

    def add_norm(
        self, x: Value | None, residual: Value, norm: Norm, scale: float | None
    ) -> tuple[Value, Value]:
        y, total = super().add_norm(x, residual, norm, scale)
        tensors = self._twin.add_norm(self._of(x) if x else None, self._of(residual), norm, scale)
        return self._known(y, tensors[0]), self._known(total, tensors[1])

    def to_fp8(self, x: Value, scale: float) -> Value:
        return self._known(super().to_fp8(x, scale), self._twin.to_fp8(self._of(x), scale))

    def linear(self, x: Value, linear: Linear) -> Value:
        return self._known(super().linear(x, linear), self._twin.linear(self._of(x), linear))

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        y = super().gated_linear(x, gate_up, scale)
        return self._known(y, self._twin.gated_linear(self._of(x), gate_up, scale))

    def gate(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        return self._known(super().gate(x, gate_up, scale), self._twin.gate(self._of(x), gate_up, scale))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._known(super().soft_cap(x, cap), self._twin.soft_cap(self._of(x), cap))

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        """A rank's share stands in for the sum over ranks. Its plans only need inputs of a likely size."""
        y, tensor = super().plugin(plugin, x, *others), self._of(x).clone()
        if not isinstance(plugin, AllReduce):
            tensor = self._twin.plugin(plugin, tensor, *map(self._of, others))
        return self._known(y, tensor)

    def sampled(self, x: Value) -> Value:
        return self._known(super().sampled(x), self._of(x))

    def _of(self, x: Value) -> torch.Tensor:
        return self._tensors[x.name]

    def _known(self, x: Value, tensor: torch.Tensor) -> Value:
        self._tensors[x.name] = tensor
        if x.name in self._published:
            self._without_noise(x.name)
        return x

    def _without_noise(self, name: str) -> None:
        exact, noisy = self._tensors[name].chunk(2)
        noisy.copy_(exact)

    def _keep_references(self, graph: Graph) -> None:
        values = self.checks.values
        for name in [*graph.inputs, *graph.outputs]:
            if name != EMBEDDING:
                values[name] = self._tensors[name].chunk(2)[0].clone()
        for name in graph.outputs:
            exact, noisy = self._tensors[name].chunk(2)
            self.checks.tolerances[name] = MARGIN * row_errors(noisy, exact).mean().item() + FLOOR
            self._without_noise(name)


@contextmanager
def twin_ops(
    checkpoint: Checkpoint, reader: WeightReader, dtype: torch.dtype, trust_remote_code: bool
) -> Iterator[TwinOps]:
    setup = probe_setup(checkpoint, torch.device("cpu"), dtype, LIMITS)
    with ThreadPoolExecutor(THREADS) as pool:
        ops = TwinOps(dtype, pool, reader)
        ops.state = prompt_state(setup, probe_prompts(checkpoint, LIMITS, trust_remote_code) * 2)
        yield ops
