"""What the tuners share: timing a trial, and running groups of candidates.

Candidates are compiled in parallel first. Each group then runs in its own process, so a crash loses little.
T/s is terabytes a second where memory is the limit, and teraflops where arithmetic is.
"""

import multiprocessing
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import (
    random_tensor,
)

DEVICE, BF16 = "cuda", torch.bfloat16


class Trial(NamedTuple):
    run: Callable[[], Any]
    amount: float
    """Bytes or operations in one call of `run`."""
    error: float = 0.0
    calls: int = 1


Candidates = Iterator[tuple[str, Any, Callable[[], Trial]]]
tensor = cache(
    lambda shape, dtype, copy=0: random_tensor(shape, dtype, DEVICE, 16.0 if dtype == FP8 else 1.0)
)


def microseconds(run: Callable[[], Any]) -> float:
    """The time of one call, over at least 20 ms of graph replays."""
    run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(4):
        run()
    graph.capture_end()

    def replay(times: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / times

    return replay(min(200, int(20 / replay(2)) + 1)) * 1000 / 4


def candidates(module: str, group: str, quick: bool) -> Candidates:
    """A group is a function of a tuner. `quick` asks it for small inputs, which compile the same kernels."""
    return getattr(import_module(module), group)(quick)


def measure(module: str, group: str) -> None:
    results = defaultdict(list)
    torch.cuda.set_stream(torch.cuda.Stream())
    for load, setting, prepare in candidates(module, group, False):
        try:
            trial = prepare()
            time = microseconds(trial.run) / trial.calls
            rate = trial.amount / time / 1e6
            results[load].append((time, f"{rate:8.2f} T/s  error {trial.error:.4f}  {setting}"))
        except Exception as error:
            results[load].append((float("inf"), f"{setting}: {str(error)[-120:]!r}"))
    for load, rows in results.items():
        print(f"== {load}", *(f"{time:9.1f} us {text}" for time, text in sorted(rows)), sep="\n", flush=True)


def compile_one(module: str, group: str, index: int) -> None:
    list(candidates(module, group, True))[index][2]()


def main(module: str, every_group: list[str]) -> None:
    groups = sys.argv[1:] or every_group
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for group in groups:
            distinct = {
                (load.split()[0], str(setting)): i
                for i, (load, setting, _) in enumerate(candidates(module, group, True))
            }
            for index in distinct.values():
                pool.submit(compile_one, module, group, index)
    for group in groups:
        subprocess.run(
            [sys.executable, "-c", f"from {__name__} import measure; measure({module!r}, {group!r})"],
            check=False,
        )
