"""Runs steps on a back end: first the forward pass, then sampling."""

import time
from collections.abc import Callable

import psutil
import torch

from llmctl.runtime.backends.base import Backend
from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.logits_processor import LogitsProcessor
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.lora.pool import AdapterPool
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.memory_plan import Headroom, MemoryPlan, activation_values
from llmctl.runtime.scheduler.sample_plan import SamplePlan
from llmctl.runtime.scheduler.step import Step


class Runner:
    """Runs each step at once, as a CPU does."""

    def __init__(self, setup: Setup, backend: Backend) -> None:
        self.setup, self.backend = setup, backend
        self._inputs, self._constants, self._cache = Inputs(setup), constant_state(setup), CacheTensors(setup)
        vocab_size = setup.checkpoint.config.vocab_size
        self._processor = LogitsProcessor(setup.limits.max_batch_size, vocab_size, setup.device)
        self._pool: AdapterPool | None = None
        self._pool_ranks = 0
        self._unsampled: tuple[torch.Tensor, torch.Tensor] | None = None
        """The last forward pass's logits, and the settings of those rows that get a draw."""
        self.padded_shapes: list[Shape] = []
        """A step is padded to the first of these that it fits."""

    def headroom(self) -> Headroom:
        memory = psutil.virtual_memory()
        values = activation_values(self.setup.checkpoint.config, self.setup.limits)
        return Headroom.on_host(memory.total, memory.available, values)

    def allocate(self, plan: MemoryPlan) -> None:
        self._cache = CacheTensors(self.setup, plan.groups)
        self._pool, self._pool_ranks = None, plan.adapters.num_ranks

    @torch.no_grad()
    def forward(self, step: Step) -> None:
        """Compute a step's logits. `sample` must follow before the next step."""
        if step.adapters:
            pool = self._pool or self._open_pool()
            for adapter, rows in step.adapters.loads:
                pool.load(adapter, rows)
        shape = self._shape_for(step)
        self._cache.move(step.transfers)
        self._inputs.upload(step, shape)
        self._unsampled = (
            self._run_model(shape)[: step.num_logits],
            self._inputs.settings(shape)[: step.num_draws],
        )

    def logits(self) -> torch.Tensor:
        """Between `forward` and `sample`: the step's logits, once they are ready."""
        assert self._unsampled
        return self._unsampled[0]

    def sample(self, plan: SamplePlan) -> Sampled:
        """Draw the step's tokens, which also stay on the device for the next step to read."""
        assert self._unsampled
        (logits, settings), self._unsampled = self._unsampled, None
        return self._processor.sample(
            logits, settings, plan, self._inputs.draws[: len(settings)], self._mark_end
        )

    def close(self) -> None:
        """Let go of the KV cache and the weights."""
        del (
            self.backend,
            self._inputs,
            self._constants,
            self._cache,
            self._pool,
            self._processor,
            self._unsampled,
        )

    def _mark_end(self) -> Callable[[], float]:
        """A function that waits for the work launched so far, and says when that ended."""
        now = time.perf_counter()
        return lambda: now

    def _open_pool(self) -> AdapterPool:
        self._pool = AdapterPool(self.setup, self._pool_ranks)
        return self._pool

    def _shape_for(self, step: Step) -> Shape:
        shape = self._inputs.shape_of(step)
        wanted = self._inputs.shape_of(step, all_spans=True) if shape.spans else shape
        return next(filter(wanted.fits, self.padded_shapes), shape)

    def _run_model(self, shape: Shape) -> torch.Tensor:
        state = self._constants | self._cache.state | self._inputs.state(shape)
        return self.backend.forward(state | self._pool.state if self._pool else state)
