"""Runs steps on a GPU without waiting for them, replaying decode steps as CUDA graphs."""

import gc
from bisect import bisect_left

import torch

from llmctl.runtime.backends.base import Backend, Setup
from llmctl.runtime.executor.batch import dummy_step
from llmctl.runtime.executor.memory import Headroom
from llmctl.runtime.executor.runner import Launch, Runner
from llmctl.runtime.executor.step import Step
from llmctl.runtime.kernels.tuning import LINEAR_TIERS

GRAPH_BYTES_PER_LAYER = 2**17
"""What the driver keeps for one graph, generously."""


class GpuRunner(Runner):
    def __init__(self, setup: Setup, backend: Backend) -> None:
        super().__init__(setup, backend)
        self._stream = torch.cuda.Stream(setup.device)
        self._sizes = setup.options.graph_batch_sizes(setup.limits.max_batch_size)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # One for the step being read and one for the step after it.
        self._results = [(self._inputs.draws.cpu().pin_memory(), torch.cuda.Event()) for _ in range(2)]
        torch.cuda.synchronize(setup.device)

    def headroom(self) -> Headroom:
        """Measured by running the largest steps, and with them every kernel that a run will need."""
        device, limits = self.setup.device, self.setup.limits
        super().allocate(1)
        torch.cuda.empty_cache()
        before, total = torch.cuda.mem_get_info(device)
        graph_bytes = 0
        if self._sizes:  # Graphs share a pool of their own, as large as the largest of them needs.
            reserved = torch.cuda.memory_reserved(device)
            self.launch(dummy_step([1] * self._sizes[-1], self.setup)).wait()
            graph_bytes = torch.cuda.memory_reserved(device) - reserved
            graph_bytes += len(self._sizes) * self.setup.checkpoint.config.num_layers * GRAPH_BYTES_PER_LAYER
            torch.cuda.empty_cache()
        for tokens in sorted(
            {1, *(min(rows, limits.max_num_tokens) for rows in (3, *LINEAR_TIERS))}, reverse=True
        ):
            self.launch(self._step_of(tokens)).wait()
        free = torch.cuda.mem_get_info(device)[0] - graph_bytes
        return Headroom(total, before - free, max(free, 0))

    def allocate(self, num_blocks: int) -> None:
        super().allocate(num_blocks)
        pool = torch.cuda.graph_pool_handle()
        collecting = gc.isenabled()
        gc.disable()  # Collecting another engine's graphs would spoil a capture.
        try:
            with torch.cuda.stream(self._stream):
                for size in reversed(self._sizes):
                    self._graphs[size] = self._capture(size, pool)
        finally:
            if collecting:
                gc.enable()

    def launch(self, step: Step) -> Launch:
        count, size = len(step.seats), self._graph_size(step)
        self._results.reverse()
        words, done = self._results[0]
        scored_logits = None
        with torch.cuda.stream(self._stream):
            if size:
                self._inputs.upload(step, padding=size - count)
                self._graphs[size].replay()
            else:
                scored_logits = self._run(self._inputs.upload(step))
            words[:count].copy_(self._inputs.draws[:count], non_blocking=True)
            done.record()
        if scored_logits is not None:
            done.synchronize()
        return Launch(words[:count], done.synchronize, scored_logits)

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()
        super().close()
        torch.cuda.empty_cache()

    def _graph_size(self, step: Step) -> int | None:
        count = len(step.seats)
        if not self._graphs or len(step.token_ids) > count or step.scored or count > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, count)]
        return size if size == count or self.setup.options.cuda_graph_padding_enabled else None

    def _capture(self, size: int, pool: object) -> torch.cuda.CUDAGraph:
        shape = self._inputs.upload(dummy_step([1] * size, self.setup))
        self._run(shape)  # Whatever a library sets up for a new shape must not be captured.
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            self._run(shape)
        finally:
            graph.capture_end()
        return graph

    def _step_of(self, tokens: int) -> Step:
        """About this many tokens over as many sequences as the limits allow, at least one of them a chunk."""
        limits = self.setup.limits
        count = max(1, min(limits.max_batch_size, tokens - 1))
        counts = [min((tokens + index) // count, limits.max_seq_len) for index in range(count)]
        step = dummy_step(counts, self.setup)
        if tokens == limits.max_num_tokens:
            step.scored = list(range(min(count, limits.max_scored_rows // counts[-1])))
        return step
