"""Sending a workload to an executor, and noting when its tokens came."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmctl.bench.workload import Workload
from llmctl.runtime.scheduler.request import RequestOutput

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient


@dataclass(frozen=True)
class Run:
    start: float
    arrivals: list[float]
    """When each request was due, which may be before the executor could take it."""
    requests: list[RequestOutput]
    peak_batch: int
    """The most requests that got a token in one step."""


def run_workload(
    executor: InprocClient,
    workload: Workload,
    advance: Callable[[int], None] = lambda count: None,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Run:
    """Run the workload to its end. `advance` is told how many requests each step ended."""
    prompts, params, schedule = workload.prompts, workload.sampling_params(), workload.arrivals
    total, most_a_step = len(workload), executor.setup.limits.max_batch_size
    arrivals: list[float] = []
    requests: list[RequestOutput] = []
    peak_batch = 0
    with collector_paused():
        start = clock()
        free_since = deque([start] * min(workload.config.concurrency or total, total))
        while len(requests) < total or executor.has_work:
            # A step admits one batch at most, so the rest of a long queue can be handed over while it runs.
            now = clock()
            for index in range(len(requests), min(total, len(requests) + min(most_a_step, len(free_since)))):
                if schedule and start + schedule[index] > now:
                    break
                freed = free_since.popleft()
                arrivals.append(start + schedule[index] if schedule else freed)
                requests.append(executor.submit(prompts[index], params[index], workload.adapter_of(index)))
            if schedule and not executor.has_work:
                sleep(max(0.0, start + schedule[len(requests)] - clock()))
                continue
            updated = executor.step()
            peak_batch = max(peak_batch, len(updated))
            if ended := [request.outputs[0] for request in updated if request.outputs[0].finish_reason]:
                free_since.extend(output.token_times[-1] for output in ended)
                advance(len(ended))
    return Run(start, arrivals, requests, peak_batch)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A full collection would walk the millions of ids and times that only a benchmark keeps."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
