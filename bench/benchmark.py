"""Measuring one workload on a loaded executor."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from llmctl.bench.adapters import load_adapters
from llmctl.bench.ceiling import ModelCost, Precision, count_work
from llmctl.bench.ideal_schedule import RequestShape
from llmctl.bench.metrics import combine, measure
from llmctl.bench.profile import profile_workload
from llmctl.bench.rates import rates_of
from llmctl.bench.report import Report, extra, new_report
from llmctl.bench.timed_run import Run, run_workload
from llmctl.bench.workload import Target, Workload, make_workload
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.schema import Recipe
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.host.progress import progress

logger = logging.getLogger(__name__)


def run_benchmark(
    executor: InprocClient,
    workload: BenchConfig | Workload,
    *,
    recipe: Recipe | None = None,
    trace: Path | None = None,
) -> Report:
    """Warm up, time the workload and return its report. The executor can be used again afterwards.

    `recipe` is only recorded. With `trace`, one batch of the requests then runs again under the profiler.
    """
    if isinstance(workload, BenchConfig):
        workload = workload_for(executor, workload)
    workload = replace(workload, adapters=load_adapters(executor, workload.config.lora))
    report = new_report("bench", executor, recipe)
    quantized = report["quantization"] != "none" or report["cache_dtype"].startswith("float8")
    report["simulated_precision"] = quantized and executor.setup.device.type == "cpu"
    _warm_up(executor, workload)
    logger.info("Timing %d requests", len(workload))
    repeats = []
    with progress("Requests", len(workload) * workload.config.repeat) as advance:
        for _ in range(workload.config.repeat):
            executor.reset_prefix_cache()
            steps = executor.stats.steps
            run = run_workload(executor, workload, advance)
            steps = executor.stats.steps - steps
            repeats.append(
                {**measure(run, workload.config.goodput), "steps": steps, "peak_batch": run.peak_batch}
            )
    report.update(combine(repeats), workload=workload.describe())
    report["ceiling"] = _ceiling(executor, workload, run, report["output_tokens_per_s"])
    if trace:
        logger.info("Profiling %d requests, apart from the timed run", run.peak_batch)
        with extra(report, "profile"):
            report["profile"] = profile_workload(executor, workload.first(run.peak_batch), trace)
    return report


def workload_for(executor: InprocClient, config: BenchConfig) -> Workload:
    setup = executor.setup
    tokenizer = executor.tokenizer if config.dataset else None
    on_gpu = setup.device.type == "cuda"
    return make_workload(config, Target(setup.checkpoint.config.vocab_size, setup.limits, tokenizer, on_gpu))


def _warm_up(executor: InprocClient, workload: Workload) -> None:
    """One full prefill step and a few decode steps, sampled as the workload is."""
    limits, prompts = executor.setup.limits, []
    room = limits.max_num_tokens if executor.setup.device.type == "cuda" else 64
    for prompt in workload.prompts[
        : min(limits.max_batch_size, workload.config.concurrency or len(workload))
    ]:
        if room > 0:
            prompts.append(prompt[:room])
            room -= len(prompt)
    lengths = [min(length, 4) for length in workload.output_lengths[: len(prompts)]]
    run_workload(executor, Workload(prompts, lengths, workload.config, None, workload.adapters))


def _ceiling(executor: InprocClient, workload: Workload, run: Run, reached: float) -> dict[str, Any]:
    setup, requests = executor.setup, []
    for request in run.requests:
        times = request.outputs[0].token_times
        drafted = len(times) - len(set(times))  # The tokens that one step accepts share their time.
        requests.append(
            RequestShape(len(request.prompt_token_ids), len(times), request.cached_tokens, drafted)
        )
    precision = Precision(setup.checkpoint.storage, setup.dtype.itemsize, executor.cache_dtype.itemsize)
    batch = min(setup.limits.max_batch_size, workload.config.concurrency or len(workload))
    cost = ModelCost(setup.checkpoint.whole_config, precision)
    work = count_work(cost, requests, batch, setup.limits.max_num_tokens)
    rates = rates_of(setup.device, setup.dtype).times(setup.num_devices)
    ceiling = work.output_tokens / work.seconds(rates)
    return {
        "output_tokens_per_s": ceiling,
        "share": reached / ceiling,
        "work": work.totals(),
        "rates": asdict(rates),
    }
