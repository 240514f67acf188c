"""Benchmarking a series of recipes, with each engine loaded once and the baseline run after it has gone."""

import gc
import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from llmctl.bench.benchmark import run_benchmark
from llmctl.bench.report import Report, extra
from llmctl.bench.sweep import Case, label
from llmctl.bench.workload import Target, Workload, make_workload
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.device import default_device
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine import Engine
from llmctl.runtime.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def run_series(
    cases: Sequence[Case], engine_for: Callable[[Recipe], Engine], *, baseline: bool
) -> list[Report]:
    """A report for each case. Neighbours that differ only in their workload share an executor."""
    reports = []
    for _, neighbours in itertools.groupby(cases, key=lambda case: case.recipe.model_dump(exclude={"bench"})):
        group = list(neighbours)
        engine = engine_for(group[0].recipe)
        workloads = [_workload(engine, case.recipe) for case in group]  # A wrong one fails before the load.
        measured, dtype = _run_group(engine, group, workloads)
        gc.collect()
        torch.cuda.empty_cache()
        if baseline:
            for report, workload in zip(measured, workloads, strict=True):
                _add_baseline(report, engine, workload, dtype)
        reports += measured
    return reports


def _workload(engine: Engine, recipe: Recipe) -> Workload:
    model, folder = engine.checkpoint.config, engine.checkpoint.folder
    tokenizer = load_tokenizer(folder, recipe.trust_remote_code) if recipe.bench.dataset else None
    limits = Limits.resolve(model, recipe.build, recipe.runtime)
    return make_workload(
        recipe.bench, Target(model.vocab_size, limits, tokenizer, default_device().type == "cuda")
    )


def _run_group(
    engine: Engine, group: list[Case], workloads: list[Workload]
) -> tuple[list[Report], torch.dtype]:
    reports = []
    with closing(engine.start(group[0].recipe)) as executor:
        for case, workload in zip(group, workloads, strict=True):
            if case.setting:
                logger.info("Setting: %s", label(case.setting))
            report = run_benchmark(executor, workload, recipe=case.recipe, trace=case.trace)
            reports.append({**report, "setting": case.setting} if case.setting else report)
            if case.setting:
                logger.info("%s: %.1f output tokens/s", label(case.setting), report["output_tokens_per_s"])
        return reports, executor.setup.dtype


def _add_baseline(report: Report, engine: Engine, workload: Workload, dtype: torch.dtype) -> None:
    from llmctl.bench.baseline import measure_transformers  # Its models take seconds to import.

    with extra(report, "baseline"):
        peer = measure_transformers(engine.checkpoint, workload, dtype, default_device())
        report["baseline"] = {**peer, "speedup": report["output_tokens_per_s"] / peer["output_tokens_per_s"]}
