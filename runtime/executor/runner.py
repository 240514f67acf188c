"""Runs steps on a back end: first the forward pass, then sampling."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import psutil
import torch

from llmctl.runtime.backends.base import Backend
from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.copies import to_device, to_host
from llmctl.runtime.executor.drafter import Drafter, accept
from llmctl.runtime.executor.logits_processor import LogitsProcessor
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.executor.sampler import sample
from llmctl.runtime.lora.pool import AdapterPool
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.headroom import Headroom, activation_values
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import Proposal, SamplePlan
from llmctl.runtime.scheduler.sampling import POSITION_WORD
from llmctl.runtime.scheduler.step import Step


class Unsampled(NamedTuple):
    """A forward pass. Its logits still have the rows that pad it."""

    logits: torch.Tensor
    shape: Shape
    num_logits: int
    num_draws: int


class Runner:
    """Runs each step at once, as a CPU does."""

    def __init__(self, setup: Setup, backend: Backend, *, drafts: bool = False) -> None:
        """One that `drafts` is a drafter's: it has many steps in flight, and applies no penalties."""
        self.setup, self.backend = setup, backend
        self.drafter: Drafter | None = None
        self._inputs = Inputs(setup, many_in_flight=drafts)
        self._constants, self._cache = constant_state(setup), CacheTensors(setup)
        slots, vocab_size = 0 if drafts else setup.limits.max_batch_size, setup.checkpoint.config.vocab_size
        self._processor = LogitsProcessor(slots, vocab_size, setup.device)
        self._pool: AdapterPool | None = None
        self._pool_ranks = 0
        self._unsampled: Unsampled | None = None
        self._padded_shapes: list[Shape] = []
        """A step is padded to the first of these that it fits."""
        self._paddings: dict[Shape, Shape] = {}
        """What that makes of the shapes of decodes."""

    @property
    def lanes(self) -> torch.Tensor:
        return self._inputs.lanes

    def for_drafts(self, setup: Setup, backend: Backend) -> Self:
        """A runner for a drafter's model, whose work is ordered with this one's."""
        return type(self)(setup, backend, drafts=True)

    def rehearse(self) -> int:
        """Run every kernel that a run will need. Returns the bytes that its CUDA graphs will take."""
        return 0

    def headroom(self) -> Headroom:
        memory = psutil.virtual_memory()
        values = activation_values(self.setup.checkpoint.config, self.setup.limits)
        return Headroom.on_host(memory.total, memory.available, values)

    def allocate(self, plan: MemoryPlan) -> None:
        self._cache = CacheTensors(self.setup, plan.groups)
        self._pool, self._pool_ranks = None, plan.adapters.num_ranks
        if self.drafter:
            self.drafter.allocate(plan)

    def move(self, transfers: Iterable[Transfer]) -> None:
        self._cache.move(transfers)

    def lasting_state(self) -> dict[str, torch.Tensor]:
        """The tensors that are the same in every step."""
        return self._constants | self._cache.state | (self.drafter.state if self.drafter else {})

    def forward(self, step: Step) -> None:
        """Compute a step's logits. `sample` or `draw` may follow."""
        if step.adapters:
            pool = self._pool or self._open_pool()
            for adapter, rows in step.adapters.loads:
                pool.load(adapter, rows)
        shape = self._shape_for(step)
        if step.transfers:
            self.move(step.transfers)
        self._inputs.upload(step, shape)
        self._unsampled = Unsampled(self._run_model(shape), shape, step.num_logits, step.num_draws)
        if self.drafter:
            self.drafter.follow(step, lambda: self._inputs.state(shape))

    def logits(self) -> torch.Tensor:
        """Between `forward` and `sample`: the step's logits, once they are ready."""
        assert self._unsampled
        return self._unsampled.logits[: self._unsampled.num_logits]

    def sample(self, plan: SamplePlan) -> Sampled:
        """Draw the step's tokens, which also stay on the device for the next step to read."""
        assert self._unsampled
        unsampled, self._unsampled = self._unsampled, None
        if self.drafter and plan.proposal and plan.proposal.feeds:
            self.drafter.feed(plan.proposal)
        return self._sample(unsampled, plan)

    def draw(self, lag: int) -> torch.Tensor:
        """In place of `sample`: plain draws on the device, as for positions that lie `lag` further on."""
        assert self._unsampled
        (logits, settings), self._unsampled = self._unpadded(self._unsampled), None
        if lag:
            settings[:, POSITION_WORD] += lag
        return sample(logits, settings)

    def close(self) -> None:
        """Let go of the KV cache and the weights."""
        del (
            self.backend,
            self.drafter,
            self._inputs,
            self._constants,
            self._cache,
            self._pool,
            self._processor,
            self._unsampled,
        )

    def pad_to(self, shapes: Iterable[Shape]) -> None:
        self._padded_shapes, self._paddings = sorted(shapes), {}

    def _unpadded(self, unsampled: Unsampled) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and the settings of those rows that get a draw."""
        logits, shape, num_logits, num_draws = unsampled
        return logits[:num_logits], self._inputs.settings(shape)[:num_draws]

    def _sample(self, unsampled: Unsampled, plan: SamplePlan) -> Sampled:
        logits, settings = self._unpadded(unsampled)
        if plan.masked:
            self._processor.mask(logits, plan.masked)
        draws = self._inputs.draws[: len(settings)]
        sampled = self._processor.sample(logits, settings, plan, draws)
        lanes = self._draft(self.drafter, plan.proposal, draws) if self.drafter else None
        return Sampled(*sampled, self._mark_end(), lanes)

    @torch.no_grad()
    def _draft(self, drafter: Drafter, proposal: Proposal | None, draws: torch.Tensor) -> torch.Tensor | None:
        """Accept this step's drafts, and make the next one's. Returns the lanes, on their way to the host."""
        drafter.see_draws(draws)
        if not proposal:
            return None
        accepted = accept(proposal, to_device(proposal.table, draws.device), draws, self.lanes)
        if proposal.table[0, Proposal.PROPOSED]:
            drafter.draft(accepted)
        return to_host(accepted.lanes)

    def _mark_end(self) -> Callable[[], float]:
        """A function that waits for the work launched so far, and says when that ended."""
        now = time.perf_counter()
        return lambda: now

    def _open_pool(self) -> AdapterPool:
        self._pool = AdapterPool(self.setup, self._pool_ranks)
        return self._pool

    def _shape_for(self, step: Step) -> Shape:
        shape = self._inputs.shape_of(step)
        if shape.spans:
            return next(filter(self._inputs.shape_of(step, all_spans=True).fits, self._padded_shapes), shape)
        if shape not in self._paddings:
            self._paddings[shape] = next(filter(shape.fits, self._padded_shapes), shape)
        return self._paddings[shape]

    @torch.no_grad()
    def _run_model(self, shape: Shape) -> torch.Tensor:
        self._inputs.write_late_words(shape)
        state = self.lasting_state() | self._inputs.state(shape)
        return self.backend.forward(state | self._pool.state if self._pool else state)
