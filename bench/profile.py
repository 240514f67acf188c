"""Recording short windows of an executor's steps, apart from any timed run."""

import gzip
import json
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from llmctl.bench.report import write_whole
from llmctl.bench.timed_run import collector_paused
from llmctl.bench.trace import STEP, StepTime, breakdown, step_times
from llmctl.bench.workload import Workload
from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.executor.inproc_client import InprocClient


class Recorder:
    """Steps an executor, with or without the profiler. A step that has any prompt tokens is `prefill`."""

    def __init__(self, executor: InprocClient) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints two lines for each window.
        self._executor, self._on_gpu = executor, executor.setup.device.type == "cuda"
        self._counts: Counter[str] = Counter()
        self._recorded: dict[str, list[StepTime]] = {}
        self._trace: dict[str, Any] = {"traceEvents": []}

    def step(self) -> str | None:
        """Run one step, and return its kind: None if it only collected an earlier step's tokens."""
        stats = self._executor.stats
        tokens, rows = stats.tokens, stats.sampled_rows
        self._executor.step()
        stats = self._executor.stats
        if stats.tokens == tokens:
            return None
        kind = "prefill" if stats.tokens - tokens > stats.sampled_rows - rows else "decode"
        self._counts[kind] += 1
        return kind

    def record(self, count: int) -> None:
        """Run up to `count` steps under the profiler."""
        kinds: list[str | None] = []
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            with profile(activities=activities) as profiler:
                while len(kinds) < count and self._executor.has_work:
                    with record_function(STEP):
                        kinds.append(self.step())
            profiler.export_chrome_trace(f"{folder}/window.json")
            window = json.loads(Path(folder, "window.json").read_text(errors="replace"), strict=False)
        for kind, step in zip(kinds, step_times(window["traceEvents"], on_gpu=self._on_gpu), strict=False):
            if kind and step.calls:
                self._recorded.setdefault(kind, []).append(step)
        self._trace = {**window, "traceEvents": self._trace["traceEvents"] + window["traceEvents"]}

    def finish(self, trace: Path) -> dict[str, Any]:
        """Write the trace, and return the breakdown of all steps and of each kind."""
        data = json.dumps(self._trace).encode()
        write_whole(trace, gzip.compress(data, compresslevel=1) if trace.suffix == ".gz" else data)
        if not self._recorded:
            raise LlmctlError(
                f"{trace} holds no kernels; the profiler needs CUPTI, and no other profiler running"
            )
        groups = {kind: (steps, self._counts[kind]) for kind, steps in self._recorded.items()}
        by_kind = {kind: breakdown([group]) for kind, group in groups.items()}
        return {**breakdown(list(groups.values())), **by_kind, "trace": str(trace)}


def profile_workload(executor: InprocClient, workload: Workload, trace: Path) -> dict[str, Any]:
    """Run the requests together, recording windows that are spread over their prompts and their outputs."""
    on_gpu = executor.setup.device.type == "cuda"
    window, parts = (5, 4) if on_gpu else (2, 1)  # A CPU step is thousands of operators.
    prompt_tokens, output_tokens = sum(map(len, workload.prompts)), sum(workload.output_lengths)
    prompt_marks = [prompt_tokens * part / parts for part in range(parts)]
    output_marks = [output_tokens * (part + 0.5) / parts for part in range(parts)]
    recorder = Recorder(executor)
    executor.reset_prefix_cache()
    tokens, rows = executor.stats.tokens, executor.stats.sampled_rows
    with collector_paused():
        for index, params in enumerate(workload.sampling_params()):
            executor.submit(workload.prompts[index], params, workload.adapter_of(index))
        while executor.has_work:
            outputs = executor.stats.sampled_rows - rows
            prompts = executor.stats.tokens - tokens - outputs
            if (prompt_marks and prompt_marks[0] <= prompts) or (output_marks and output_marks[0] <= outputs):
                prompt_marks = [mark for mark in prompt_marks if mark > prompts]
                output_marks = [mark for mark in output_marks if mark > outputs]
                recorder.record(window)
            else:
                recorder.step()
    return {"num_requests": len(workload), **recorder.finish(trace)}
