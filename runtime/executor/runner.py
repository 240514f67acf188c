"""Runs steps on a back end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from llmctl.runtime.backends.base import Backend, Setup
from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.cache import allocate_cache, constant_state
from llmctl.runtime.executor.memory import Headroom
from llmctl.runtime.executor.sampler import DRAW, sample
from llmctl.runtime.executor.step import Step


@dataclass(slots=True)
class Launch:
    """A step that may still be running."""

    words: torch.Tensor
    wait: Callable[[], None] = lambda: None
    scored_logits: torch.Tensor | None = None
    """The logits of the scored sequences' rows, ready now and valid until the next launch."""

    def draws(self) -> np.ndarray:
        self.wait()
        return self.words.numpy().view(DRAW)[:, 0]


class Runner:
    """Runs each step at once, as a CPU does."""

    def __init__(self, setup: Setup, backend: Backend) -> None:
        self.setup, self.backend = setup, backend
        self._inputs = Inputs(setup)
        self._state = constant_state(setup)

    def headroom(self) -> Headroom:
        """The cache may use a quarter of the free memory, which other programs share."""
        config, limits = self.setup.checkpoint.config, self.setup.limits
        widths = 4 * (config.intermediate_size + config.hidden_size)
        rows = limits.max_batch_size + limits.max_scored_rows
        activations = 4 * (limits.max_num_tokens * widths + rows * config.vocab_size)
        memory = psutil.virtual_memory()
        return Headroom(memory.total, activations, max(memory.available - activations, 0) // 4)

    def allocate(self, num_blocks: int) -> None:
        self._state |= allocate_cache(self.setup, num_blocks)

    def launch(self, step: Step) -> Launch:
        scored_logits = self._run(self._inputs.upload(step))
        return Launch(self._inputs.draws[: len(step.seats)].clone(), scored_logits=scored_logits)

    def close(self) -> None:
        """Let go of the cache and the weights."""
        self._state.clear()
        del self.backend, self._inputs

    @torch.no_grad()
    def _run(self, shape: Shape) -> torch.Tensor | None:
        state = self._state | self._inputs.state(shape)
        logits = self.backend.forward(state)
        self._inputs.draws[: shape.draws] = sample(logits[: shape.draws], state["settings"])
        return logits[shape.draws :] if shape.scored_rows else None
