"""Runs steps on a back end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from llmctl.runtime.backends.base import Backend
from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.sampler import DRAW, sample
from llmctl.runtime.lora.pool import AdapterPool
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.memory_plan import Headroom, MemoryPlan
from llmctl.runtime.scheduler.step import Step


@dataclass(slots=True)
class Launch:
    """A step that may still be running."""

    words: torch.Tensor
    logits: torch.Tensor | None = None
    """If the step `reads_logits`: ready now, and valid until the next launch."""
    wait: Callable[[], None] = lambda: None

    def draws(self) -> np.ndarray:
        self.wait()
        return self.words.numpy().view(DRAW)[:, 0]


class Runner:
    """Runs each step at once, as a CPU does."""

    def __init__(self, setup: Setup, backend: Backend) -> None:
        self.setup, self.backend = setup, backend
        self._inputs, self._constants, self._cache = Inputs(setup), constant_state(setup), CacheTensors(setup)
        self._pool: AdapterPool | None = None
        self._pool_ranks = 0
        self.padded_shapes: list[Shape] = []
        """A step is padded to the first of these that it fits."""

    def headroom(self) -> Headroom:
        """The cache may use a quarter of the free memory, which other programs share."""
        config, limits = self.setup.checkpoint.config, self.setup.limits
        widths = 4 * (config.intermediate_size + config.hidden_size)
        rows = limits.max_batch_size + limits.max_scored_rows
        activations = 4 * (limits.max_num_tokens * widths + rows * config.vocab_size)
        memory = psutil.virtual_memory()
        return Headroom(memory.total, activations, max(memory.available - activations, 0) // 4)

    def allocate(self, plan: MemoryPlan) -> None:
        self._cache = CacheTensors(self.setup, plan.groups)
        self._pool, self._pool_ranks = None, plan.adapters.num_ranks

    def launch(self, step: Step) -> Launch:
        draws, logits = self._run(step)
        return Launch(draws.clone(), logits)

    def close(self) -> None:
        """Let go of the cache and the weights."""
        del self.backend, self._inputs, self._constants, self._cache, self._pool

    @torch.no_grad()
    def _run(self, step: Step) -> tuple[torch.Tensor, torch.Tensor | None]:
        if step.adapters:
            pool = self._pool or self._open_pool()
            for adapter, rows in step.adapters.loads:
                pool.load(adapter, rows)
        shape, count = self._shape_for(step), step.num_draws
        self._cache.move(step.transfers)
        self._inputs.upload(step, shape)
        logits = self._forward(shape)
        if step.edits:
            step.edits.apply(logits)
        draws = self._inputs.draws[:count]
        draws.copy_(sample(logits[:count], self._inputs.settings(shape)[:count]))
        return draws, logits[: step.num_logits] if step.reads_logits else None

    def _open_pool(self) -> AdapterPool:
        self._pool = AdapterPool(self.setup, self._pool_ranks)
        return self._pool

    def _shape_for(self, step: Step) -> Shape:
        shape = self._inputs.shape_of(step)
        wanted = self._inputs.shape_of(step, all_spans=True) if shape.spans else shape
        return next(filter(wanted.fits, self.padded_shapes), shape)

    def _forward(self, shape: Shape) -> torch.Tensor:
        state = self._constants | self._cache.state | self._inputs.state(shape)
        return self.backend.forward(state | self._pool.state if self._pool else state)
