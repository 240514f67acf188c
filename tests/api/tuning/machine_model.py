"""A made-up GPU, on which a search takes no time and gives the same figures every time.

It steps through the requests itself, with overheads and tiles that the search's forecast knows nothing of.
"""

import math
import random
import zlib
from collections import deque

import numpy as np

from llmctl.api.selection import Selection
from llmctl.api.tuning.command import SearchOptions, tune
from llmctl.api.tuning.lab import Lab, OutOfTimeError
from llmctl.api.tuning.texts import AccuracyOptions
from llmctl.bench.cards import CARDS

LLAMA_8B = "llama-3.1-8b-fp8-random.yaml"
SHORT = {"isl": 100, "osl": 20}
STEP_MS = {"none": (5.9, 0.0215), "fp8": (3.1, 0.0122), "int4_awq": (2.3, 0.027)}
"""For each algo: what reading the weights takes, and what each token's arithmetic does."""


def measure(recipe, lengths):
    """The metrics of requests with these input and output lengths."""
    wanted, runtime = recipe.quantization, recipe.runtime
    algo, narrow = (wanted.algo, wanted.kv_cache == "fp8") if wanted else ("none", False)
    read, per_token = STEP_MS[algo]
    budget = runtime.max_num_tokens or recipe.build.max_num_tokens
    slots = min(runtime.max_batch_size or recipe.build.max_batch_size, budget)
    slow = 1.3 if recipe.backend == "tensorrt" else 1.0
    slow *= 1.02 if runtime.scheduler_config.context_chunking_policy == "EQUAL_PROGRESS" else 1
    waiting, free = deque(lengths), deque([0.0] * (recipe.bench.concurrency or len(lengths)))
    now, step, context, done, running, ending, ttft, tpot = 0.0, 0, 0, 0, 0, {}, [], []
    while waiting or running:
        tokens, admitted = running, []
        while waiting and len(admitted) < min(len(free), slots - running) and tokens < budget:
            chunk = min(waiting[0][0] - done, budget - tokens)
            tokens, done = tokens + chunk, done + chunk
            if done == waiting[0][0]:
                admitted.append(waiting.popleft())
                done = 0
        arithmetic = per_token * 64 * math.ceil(tokens / 64)
        now += slow * (0.15 + (read**3 + arithmetic**3) ** (1 / 3) + context * (2.2e-5 if narrow else 4.4e-5))
        step, context = step + 1, context + running
        for isl, osl in admitted:
            ttft.append(now - free.popleft())
            ending.setdefault(step + osl - 1, []).append((now, isl, osl))
            running, context = running + 1, context + isl
        for first, isl, osl in ending.pop(step, ()):
            tpot.append((now - first) / max(osl - 1, 1))
            running, context = running - 1, context - isl - osl + 1
            free.append(now)
    return {
        "output_tokens_per_s": 1e3 * sum(osl for _, osl in lengths) / now,
        "duration_s": now / 1e3,
        "ttft_ms.p99": float(np.percentile(ttft, 99)),
        "tpot_ms.p99": float(np.percentile(tpot, 99)),
    }


class ModelLab(Lab):
    """`change` gets each run's recipe, workload and metrics. `workbench` measures accuracy."""

    def __init__(self, noise=0.0, change=lambda recipe, workload, metrics: None, workbench=None, seed=0):
        super().__init__()
        self._seed = seed
        self.now, self.runs, self.builds = 15.0, [], []
        self._noise, self._change, self._real, self._loaded = noise, change, workbench, None

    def clock(self):
        return self.now

    def speed(self, recipe, workload):
        metrics = measure(recipe, list(zip(map(len, workload.prompts), workload.output_lengths, strict=True)))
        run = self._seed, recipe.model_dump(exclude={"model"}), workload.config.seed  # Its path may vary.
        luck = random.Random(zlib.crc32(repr(run).encode())).gauss(1, self._noise)
        metrics = {name: value / luck if "per_s" in name else value * luck for name, value in metrics.items()}
        self.runs.append((recipe, workload))
        self._change(recipe, workload, metrics)
        loaded, self._loaded = self._loaded, recipe.model_dump(exclude={"bench"})
        start = 0.0 if loaded == self._loaded else 3.5
        self._spend(start + metrics["duration_s"])
        return {"device": "a model", "versions": {"llmctl": "0"}}, {**metrics, "start_s": start}

    def _call(self, method, *arguments):
        if method == "build":
            self.builds += arguments
        self._spend(2.0)
        return getattr(self._real, method)(*arguments) if self._real else None

    def _spend(self, seconds):
        self.now += seconds
        if self.now > self.deadline:
            self.now = max(self.deadline, self.now - seconds)
            raise OutOfTimeError("the budget ran out")


def run_tune(output, lab, workload, *, recipe=LLAMA_8B, overrides=(), texts=None, gpu="h100", **options):
    selection, accuracy = (
        Selection(recipe=str(recipe), overrides=overrides),
        AccuracyOptions(texts and str(texts)),
    )
    return tune(
        selection, workload, SearchOptions(**options), accuracy, output, make_lab=lambda: lab, card=CARDS[gpu]
    )
