"""What `llmctl bench` does. All that can be wrong with its arguments is found before torch is imported."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.api.arguments import expecting_adapters
from llmctl.api.selection import Selection
from llmctl.api.sweeps import swept_recipes
from llmctl.bench.adapters import adapter_sources
from llmctl.bench.gates import BENCH_METRICS, Gate
from llmctl.bench.report import Report, require_writable
from llmctl.bench.sweep import Case, conclude, parse_sweeps
from llmctl.bench.workload import parse_request
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.data.corpus import check_local
from llmctl.runtime.host import machine
from llmctl.runtime.host.files import expand_path

logger = logging.getLogger(__name__)

MOST_REQUESTS = 1_000_000
MOST_REPEATS = 10_000


def benchmark(
    selection: Selection,
    workload: Mapping[str, Any],
    *,
    sweeps: Sequence[str] = (),
    goodput: Sequence[str] = (),
    require: Sequence[str] = (),
    baseline: str | None = None,
    trace: Path | None = None,
    url: str | None = None,
    api_key: str | None = None,
    served_model_name: str | None = None,
) -> Report:
    """The report, with its gates checked but not enforced.

    `workload` holds keys of the recipe's `bench` section, where None leaves the recipe's value. The other
    arguments are written as their flags are.
    """
    given = {**workload, **goodput_limits(goodput)}
    values = {f"bench.{key}": value for key, value in given.items() if value is not None}
    every_backend = (selection.backend or "").lower() == "all"
    skipped: dict[str, str] = {}
    if every_backend:
        names, skipped = _backends()
        selection, sweeps = replace(selection, backend=None), [f"backend={','.join(names)}", *sweeps]
    settings = parse_sweeps(sweeps)
    server = None
    if url is not None:
        from llmctl.api.url_target import UrlTarget

        if baseline is not None or trace:
            raise InputError("--baseline and --profile need an engine in this process; leave out --url")
        server = UrlTarget.find(url, api_key, served_model_name, selection, settings)
        selection = server.selection
    elif api_key is not None or served_model_name is not None:
        raise InputError("--api-key and --served-model-name are for a server; give its --url")
    if trace:
        require_writable(trace := expand_path(trace))
    recipes, opened = swept_recipes(selection, values, settings, or_last_built=True)
    if baseline is not None:
        _check_baseline(baseline, recipes)
    gates = _gates(require, recipes, baseline=bool(baseline), profile=bool(trace))
    check_workloads(recipes)
    if server:
        return conclude(server.run(list(map(Case, recipes, settings)), opened, gates), gates)
    cases = [
        Case(expecting_adapters(recipe, opened) if recipe.bench.lora else recipe, setting, own_trace)
        for recipe, setting, own_trace in zip(recipes, settings, _traces(trace, len(settings)), strict=True)
    ]

    from llmctl.bench.series import run_series

    runs = run_series(cases, lambda recipe: pipeline.engine_for(recipe, opened), baseline=bool(baseline))
    report = conclude(runs, gates, each_backend=every_backend)
    return {**report, "skipped": skipped} if skipped else report


def goodput_limits(texts: Sequence[str]) -> dict[str, str]:
    limits: dict[str, str] = {}
    for pair in re.split(r"[,\s]+", " ".join(texts).strip()) if texts else ():
        match = re.fullmatch(r"(ttft|tpot|e2e)l?(?:_ms)?[:=](.+)", pair.lower())
        if not match:
            raise InputError(
                f"--goodput {pair}: expected ttft, tpot or e2e and milliseconds, such as ttft:200"
            )
        if limits.setdefault(f"goodput.{match[1]}_ms", match[2]) != match[2]:
            raise InputError(f"--goodput gives {match[1]} two limits; leave one out")
    return limits


def _backends() -> tuple[list[str], dict[str, str]]:
    """The back ends that this machine has, and why it lacks any other."""
    from llmctl.runtime.backends.device import default_device

    if default_device().type != "cuda":
        reason = "it needs an NVIDIA GPU"
    elif not (machine.version_of(machine.RTX) or machine.version_of(machine.FULL)):
        reason = "it is not installed"
    else:
        return ["tensorrt", "torch"], {}
    logger.warning("Leaving out the tensorrt back end: %s", reason)
    return ["torch"], {"tensorrt": reason}


def _check_baseline(name: str, recipes: list[Recipe]) -> None:
    if name.lower() != "transformers":
        raise InputError(f"--baseline {name}: the only baseline is transformers")
    if any(recipe.bench.request_rate for recipe in recipes):
        raise InputError(
            "transformers' generate can't take requests as they arrive; leave out the request rate"
        )
    if any(recipe.bench.lora for recipe in recipes):
        raise InputError("the baseline runs no adapters; leave out --baseline or --lora")


def _gates(texts: Sequence[str], recipes: list[Recipe], *, baseline: bool, profile: bool) -> list[Gate]:
    goodput = all(recipe.bench.goodput.model_dump(exclude_none=True) for recipe in recipes)
    measured = {"--goodput": goodput, "--baseline": baseline, "--profile": profile}
    flags = [flag for flag, is_on in measured.items() if is_on]
    return [Gate.parse(text, BENCH_METRICS, flags) for text in texts]


def check_workloads(recipes: list[Recipe]) -> None:
    """Refuse counts beyond the limits, and read the adapters' configs and the local data, each once."""
    for bench in (recipe.bench for recipe in recipes):
        if bench.repeat > MOST_REPEATS:
            raise InputError(f"bench.repeat can be {MOST_REPEATS:,} at most; lower it")
        key = "num_requests" if bench.num_requests else "concurrency"  # The default count follows from that.
        if (getattr(bench, key) or 0) > MOST_REQUESTS:
            raise InputError(f"bench.{key} asks for more than {MOST_REQUESTS:,} requests; lower it")
    for lora in dict.fromkeys(recipe.bench.lora for recipe in recipes):
        if lora:
            adapter_sources(lora)
    for data, count in dict.fromkeys((recipe.bench.dataset, recipe.bench.num_requests) for recipe in recipes):
        if data:
            check_local(data, parse_request, count)


def _traces(path: Path | None, count: int) -> list[Path | None]:
    """A file for each setting of a sweep: trace-1.json.gz and so on."""
    if path is None or count == 1:
        return [path] * count
    stem, dot, suffixes = path.name.partition(".")
    return [path.with_name(f"{stem}-{number}{dot}{suffixes}") for number in range(1, count + 1)]
