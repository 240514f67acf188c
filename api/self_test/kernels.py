"""Each of a model's operations on the GPU, against plain PyTorch on the very same inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from llmctl.api.self_test.cases import Case, Result
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.backends.torch_backend import ops_for
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import Inputs, bare_step
from llmctl.runtime.executor.cache_tensors import CacheTensors
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.lora.adapter import random_adapter
from llmctl.runtime.lora.ops import with_adapters
from llmctl.runtime.lora.pool import AdapterPool
from llmctl.runtime.models.constants import constant_state
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.scheduler.adapter_pages import StepAdapters
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.weights.fp8 import widen
from llmctl.runtime.weights.linear import Linear

LIMITS = Limits(max_batch_size=16, max_num_tokens=1024, max_seq_len=1024, tokens_per_block=64)
STEPS = ((1,), (1,) * 5, (1,) * 4 + (8,), (1,) * 4 + (44,), (1,) * 4 + (600,))
"""The tokens of each sequence. Together the steps reach the settings for one, few and many rows."""
CACHED = 150
RANK = 16
TOLERANCE, FP8_TOLERANCE = 0.015, 0.04
"""Relative. In FP8, values near the middle between two numbers may be rounded to either."""


class References(PlainOps):
    """On a GPU too, plugins run their references."""

    def plugin(self, plugin: Plugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        width, dtype = plugin.output(x.shape[1], x.dtype)
        out = x.new_empty((len(x), width), dtype=dtype)
        plugin.reference(out, x, *others, *(self.state[name].clone() for name in plugin.state))
        return out

    def adapted_linear(self, x: torch.Tensor, linear: Linear, adapters: Plugin) -> torch.Tensor:
        return self.plugin(adapters, self.linear(x, linear), x)


class Compared:
    """Stands in for `ops`, and notes how far each result is from the reference's."""

    def __init__(self, ops: PlainOps) -> None:
        self._ops, self._references = ops, References(ops.dtype)
        self.errors: dict[str, float] = defaultdict(float)
        self.state: Mapping[str, torch.Tensor] = {}

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        def both(*arguments: Any) -> Any:
            self._ops.state = self._references.state = self.state
            copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in arguments]
            expected = getattr(self._references, operation)(*copies)
            found = getattr(self._ops, operation)(*arguments)
            pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
            name = arguments[0].name if operation == "plugin" else operation
            self.errors[name] = max(self.errors[name], *(_distance(*pair) for pair in pairs))
            return found

        return both


def setup_for(case: Case, folder: Path, device: torch.device, dtype: torch.dtype) -> Setup:
    return probe_setup(Checkpoint.open(case.write(folder)), device, dtype, LIMITS)


def run_steps(ops: Any, setup: Setup, *, adapters: bool) -> None:
    reader = WeightReader(setup.checkpoint, setup.dtype, setup.device)
    model, weights = reader.model(), reader.plugin_weights()
    model = replace(model, layers=list(model.layers))
    for adapted in {False, adapters}:
        for state in _states(setup, adapted):
            ops.state = state | weights
            decode(with_adapters(ops, setup.checkpoint.config) if adapted else ops, model)


def check_kernels(case: Case, folder: Path, device: torch.device, dtype: torch.dtype) -> Result:
    setup = setup_for(case, folder, device, dtype)
    ops, limit = Compared(ops_for(setup)), FP8_TOLERANCE if "fp8" in setup.checkpoint.algos else TOLERANCE
    run_steps(ops, setup, adapters=case.adapters)
    failed = [name for name, error in ops.errors.items() if error > limit]
    shown = failed or [max(ops.errors, key=ops.errors.__getitem__)]
    detail = ", ".join(f"{name} is off by {ops.errors[name]:.2%}" for name in shown)
    return Result("", "FAILED" if failed else "passed", f"{detail}; the limit is {limit:.1%}")


def _states(setup: Setup, adapted: bool) -> Iterator[dict[str, torch.Tensor]]:
    """Every sequence follows `CACHED` tokens, whose keys, values and states are random."""
    inputs, constants, pool = Inputs(setup), constant_state(setup), AdapterPool(setup, RANK)
    rows = np.arange(1, RANK + 1)
    pool.load(random_adapter(setup.checkpoint, RANK, 0), rows)
    draws, columns = np.random.default_rng(0), np.column_stack([rows, np.ones_like(rows)])
    for counts, drafted in [*((counts, False) for counts in STEPS), ((1, 1), True)]:
        step = bare_step(setup, [[0] * (CACHED + count) for count in counts], own_blocks=True)
        step.starts, step.counts = step.starts + CACHED, np.array(counts)
        step.token_ids = draws.integers(setup.checkpoint.config.vocab_size, size=sum(counts)).tolist()
        if drafted:
            step.drafts[0] = Draft()
            step.drafts[0].grow([2, 3, 4])
        if adapted:
            step.adapters = StepAdapters(1 - np.arange(len(counts), dtype=np.int32) % 2, columns, [])
        cache = CacheTensors(setup, num_blocks=step.tables[0].size + 1).state
        for tensor in cache.values():
            if tensor.is_floating_point():
                tensor.copy_(torch.randn(tensor.shape, device=setup.device))
        inputs.upload(step, shape := inputs.shape_of(step))
        yield constants | cache | inputs.state(shape) | pool.state


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    found, expected = widen(found), widen(expected)
    return ((found - expected).norm() / expected.norm().clamp_min(1e-12)).nan_to_num(torch.inf).item()
