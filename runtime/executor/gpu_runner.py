"""Runs steps on a GPU without waiting for them, replaying all but the largest as CUDA graphs."""

import gc
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Self

import numpy as np
import torch

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.backends.base import Backend
from llmctl.runtime.executor.batch import Shape, bare_step
from llmctl.runtime.executor.graph_shapes import graph_shapes
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.kernels.tuning.linear import LINEAR_TIERS
from llmctl.runtime.kernels.tuning.lora import ADAPTED_TIERS
from llmctl.runtime.lora.pool import AdapterPool
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import StepAdapters
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.scheduler.memory_plan import Headroom, MemoryPlan
from llmctl.runtime.scheduler.sample_plan import SamplePlan, rehearsal, rehearsed_proposal
from llmctl.runtime.scheduler.step import Chains, Step

GRAPH_BYTES_PER_LAYER = 2**17
"""What the driver keeps for one graph, generously. One with adapters has twice the kernels."""
REPLAY_TOLERANCE = 1e-3
"""A replay runs the very same kernels. With several ranks, NCCL might sum in another order."""


class GpuRunner(Runner):
    def __init__(self, setup: Setup, backend: Backend, *, drafts: bool = False) -> None:
        super().__init__(setup, backend, drafts=drafts)
        self._stream = torch.cuda.Stream(setup.device)
        self._drafts = drafts
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._graph_pool: object = None
        self._expects_adapters = setup.options.expects_adapters and backend.takes_adapters
        self._last_end: tuple[torch.cuda.Event, float] | None = None
        torch.cuda.synchronize(setup.device)

    def for_drafts(self, setup: Setup, backend: Backend) -> Self:
        runner = super().for_drafts(setup, backend)
        runner._stream = self._stream
        return runner

    def headroom(self) -> Headroom:
        """Measured by running the largest steps."""
        torch.cuda.synchronize(self.setup.device)
        torch.cuda.empty_cache()
        before, total = torch.cuda.mem_get_info(self.setup.device)
        graph_bytes = (self.drafter.rehearse() if self.drafter else 0) + self.rehearse()
        free = torch.cuda.mem_get_info(self.setup.device)[0] - graph_bytes
        return Headroom(total, max(before - free, 0), max(free, 0))

    def rehearse(self) -> int:
        device, limits, drafts = self.setup.device, self.setup.limits, self.setup.options.speculative_config
        graph_bytes, adapted = 0, self._expects_adapters
        torch.cuda.empty_cache()
        # Graphs share a pool of their own, as large as the largest needs.
        if shapes := self._shapes_to_capture():
            reserved = torch.cuda.memory_reserved(device)
            self._rehearse(_adapted(self._step_of(max(shapes).tokens, decodes_only=True), adapted))
            layers = len(shapes) * self.setup.checkpoint.config.num_layers * (3 if adapted else 1)
            graph_bytes = torch.cuda.memory_reserved(device) - reserved + layers * GRAPH_BYTES_PER_LAYER
            torch.cuda.empty_cache()
        for kind in dict.fromkeys((adapted, False)):
            tiers = 1, 3, *LINEAR_TIERS, *(ADAPTED_TIERS if kind else ())
            for tokens in sorted({min(rows, limits.max_num_tokens) for rows in tiers}, reverse=True):
                self._rehearse(_adapted(self._step_of(tokens), kind), edits=True)
        if drafts and not drafts.on_device and min(limits.max_num_tokens, limits.max_seq_len) > 1:
            self._rehearse(self._draft_step())
        if drafts and self.drafter and min(limits.max_num_tokens, limits.max_seq_len) > 2:
            self.forward(self._step_of(1))
            self.sample(SamplePlan(proposal=rehearsed_proposal(drafts.max_draft_len))).wait()
            step, first = self._step_of(1), np.zeros(1, np.int64)
            step.chains = Chains(first, first, first)
            self._rehearse(step)
        return graph_bytes

    def allocate(self, plan: MemoryPlan) -> None:
        super().allocate(plan)
        self._graph_pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream), torch.no_grad():
            self._capture_all(adapted=False)
            if self._expects_adapters:
                self._open_pool()
            if self._graphs and self.backend.name == "tensorrt" and not self.setup.checkpoint.shard:
                self._check_replay()

    def forward(self, step: Step) -> None:
        with torch.cuda.stream(self._stream):
            super().forward(step)

    def logits(self) -> torch.Tensor:
        self._stream.synchronize()
        return super().logits()

    def sample(self, plan: SamplePlan) -> Sampled:
        with torch.cuda.stream(self._stream):
            return super().sample(plan)

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()
        super().close()
        torch.cuda.empty_cache()

    def _mark_end(self) -> Callable[[], float]:
        event, launched = torch.cuda.Event(enable_timing=True), time.perf_counter()
        event.record()

        def wait() -> float:
            """If the host comes late, the GPU's clock gives the time since the end of the step before."""
            late = event.query()
            event.synchronize()
            ended = time.perf_counter()
            if late and self._last_end:
                before, then = self._last_end
                ended = min(max(then + before.elapsed_time(event) / 1000, launched), ended)
            self._last_end = event, ended
            return ended

        return wait

    def _rehearse(self, step: Step, *, edits: bool = False) -> None:
        self.forward(step)
        vocab_size, edits = self.setup.checkpoint.config.vocab_size, edits and not self._drafts
        self.sample(rehearsal(step, vocab_size) if edits else SamplePlan()).wait()

    def _open_pool(self) -> AdapterPool:
        """Steps with adapters get graphs of their own, so that the others pay nothing for them."""
        self._stream.synchronize()
        try:
            pool = super()._open_pool()
            if self._graph_pool is not None:
                self._capture_all(adapted=True)
        except torch.OutOfMemoryError as error:
            raise InputError(
                "no memory is left for adapters; set runtime.max_loras, so that the start plans for them, "
                "or lower runtime.peft_cache_config.device_cache_percent"
            ) from error
        return pool

    def _run_model(self, shape: Shape) -> torch.Tensor:
        if shape not in self._graphs:
            return super()._run_model(shape)
        graph, logits = self._graphs[shape]
        graph.replay()
        return logits

    def _shapes_to_capture(self) -> list[Shape]:
        return graph_shapes(self.setup, self._inputs.span, verifies=self.drafter is not None)

    def _capture_all(self, *, adapted: bool) -> None:
        shapes = [shape._replace(adapted=adapted) for shape in self._shapes_to_capture()]
        collecting = gc.isenabled()
        gc.disable()  # Collecting another engine's graphs would spoil a capture.
        try:
            for shape in sorted(shapes, reverse=True):
                self._graphs[shape] = self._capture(shape)
        finally:
            if collecting:
                gc.enable()
        if self.setup.options.cuda_graph_padding_enabled:
            self.padded_shapes = sorted(self._graphs)

    def _capture(self, shape: Shape) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        self._inputs.upload(self._draft_step() if shape.trees else self._step_of(1), shape)
        super()._run_model(shape)  # Whatever a library sets up for a new shape must not be captured.
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            logits = super()._run_model(shape)
        finally:
            graph.capture_end()
        return graph, _alias(logits)

    def _check_replay(self) -> None:
        """One TensorRT context serves all graphs, so a later capture might have spoiled the first."""
        shape = max(shape for shape in self._graphs if not (shape.spans or shape.adapted))
        found = []
        for run in (self._run_model, super()._run_model):
            self._inputs.upload(bare_step(self.setup, [[1]], own_blocks=True), shape)
            found.append(run(shape)[:1].nan_to_num())
        if not (error := logit_error(*found)) <= REPLAY_TOLERANCE:
            raise LlmctlError(
                f"a CUDA graph of the TensorRT plans gives logits {error:.1%} away from the same step "
                "without it; set runtime.use_cuda_graph=false, or use `--backend torch`"
            )

    def _step_of(self, tokens: int, *, decodes_only: bool = False) -> Step:
        """About this many tokens over as many sequences as the limits allow, at least one of them a chunk."""
        limits = self.setup.limits
        count = max(1, min(limits.max_batch_size, tokens if decodes_only else tokens - 1))
        counts = [min((tokens + index) // count, limits.max_seq_len) for index in range(count)]
        step = bare_step(self.setup, [[0] * length for length in counts])
        if tokens == limits.max_num_tokens and not decodes_only:
            step.scored = list(range(min(count, limits.max_scored_rows // counts[-1])))
        return step

    def _draft_step(self) -> Step:
        step, draft = bare_step(self.setup, [[0]]), Draft()
        draft.grow([0])
        step.drafts[0] = draft
        return step


def _adapted(step: Step, adapted: bool) -> Step:
    step.adapters = StepAdapters.unused(len(step.slots)) if adapted else None
    return step


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, not owned, so that all graphs' logits can share their pool's space.

    The pool lives as long as its graphs, and logits are read before another graph runs.
    """
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": (tensor.nbytes,),
        "typestr": "|u1",
        "version": 2,
    }
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw.view(tensor.dtype).view(tensor.shape)
