"""Where each step's time went, read from the events of a PyTorch profiler trace."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Event = Mapping[str, Any]

STEP = "llmctl step"
"""The name of the annotation around each call of `Executor.step`."""
TOP_KERNELS = 12

_ATTENTION = re.compile(r"attention|prefill|fmha|flash", re.IGNORECASE)
_GEMM = re.compile(r"nvjet|gemm|gemv|xmma|cutlass|cublas|splitk|linear|matmul|aten::(add)?mm|^block_", re.I)


@dataclass
class StepTime:
    """Microseconds. Kernels, idle time within the step and the gap before it add up to the step's time."""

    kernels: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[str] = field(default_factory=Counter)
    idle_within: float = 0.0
    gap_before: float | None = None
    """Unknown for the first step of a trace."""


def kind_of(kernel: str) -> str:
    return "attention" if _ATTENTION.search(kernel) else "products" if _GEMM.search(kernel) else "other"


def step_times(events: Sequence[Event], *, on_gpu: bool) -> list[StepTime]:
    """One entry for each annotated step, in order. On a CPU, PyTorch's operators stand in for kernels."""
    spans = sorted(
        (event["ts"], event["ts"] + event["dur"])
        for event in events
        if event.get("cat") == "user_annotation" and event["name"] == STEP
    )
    starts = [start for start, _ in spans]
    steps = [StepTime() for _ in spans]
    busy_until: float | None = None
    for launched, event in sorted(_work(events, on_gpu), key=lambda pair: (pair[1]["ts"], -pair[1]["dur"])):
        index = bisect.bisect_right(starts, launched) - 1
        if index < 0 or launched > spans[index][1]:
            continue
        step, start, end = steps[index], event["ts"], event["ts"] + event["dur"]
        if busy_until is not None and step.calls:
            step.idle_within += max(0.0, start - busy_until)
        elif busy_until is not None:
            step.gap_before = max(0.0, start - busy_until)
        # A dependent launch starts early and waits, so time that two kernels share is the earlier one's.
        start = start if busy_until is None else max(start, busy_until)
        if on_gpu or end > start:
            step.kernels[event["name"]] += max(0.0, end - start)
            step.calls[event["name"]] += 1
        busy_until = max(start, end)
    return steps


def _work(events: Sequence[Event], on_gpu: bool) -> list[tuple[float, Event]]:
    """Each piece of work, with the time at which the host launched it."""
    if not on_gpu:
        return [(event["ts"], event) for event in events if event.get("cat") == "cpu_op"]
    # Every kernel of a CUDA graph carries the correlation number of the graph's launch.
    launches = {
        event["args"]["correlation"]: event["ts"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver") and "correlation" in event.get("args", {})
    }
    return [
        (launches[event["args"]["correlation"]], event)
        for event in events
        if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")
        and not re.match("Memcpy (HtoD|DtoH)", event["name"])  # Nothing is computed during these.
        and event.get("args", {}).get("correlation") in launches
    ]


def breakdown(groups: Sequence[tuple[Sequence[StepTime], int]]) -> dict[str, Any]:
    """The mean step, where each group of recorded steps stands for a number of steps that were run."""
    total = sum(count for _, count in groups)
    kernels: defaultdict[str, float] = defaultdict(float)
    calls: defaultdict[str, float] = defaultdict(float)
    within = between = 0.0
    for steps, count in groups:
        weight = count / total / len(steps)
        for step in steps:
            within += weight * step.idle_within
            for name, micros in step.kernels.items():
                kernels[name] += weight * micros
                calls[name] += weight * step.calls[name]
        if gaps := [step.gap_before for step in steps if step.gap_before is not None]:
            between += count / total * sum(gaps) / len(gaps)
    whole = sum(kernels.values()) + within + between
    shares = dict.fromkeys(("products", "attention", "other"), 0.0)
    for name, micros in kernels.items():
        shares[kind_of(name)] += micros / whole
    return {
        "steps": total,
        "recorded_steps": sum(len(steps) for steps, _ in groups),
        "step_ms": whole / 1e3,
        **shares,
        "idle": (within + between) / whole,
        "idle_between_steps": between / whole,
        "top_kernels": [
            {
                "name": name,
                "kind": kind_of(name),
                "share": kernels[name] / whole,
                "ms_per_step": kernels[name] / 1e3,
                "calls_per_step": calls[name],
            }
            for name in sorted(kernels, key=kernels.__getitem__, reverse=True)[:TOP_KERNELS]
        ],
    }
