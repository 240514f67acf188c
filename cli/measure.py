"""`llmctl bench`."""

import logging
import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.measure_output import RESULTS, ReportOption, RequireOption, deliver, report_files
from llmctl.cli.options import (
    PANEL,
    EngineOption,
    ExtraOptionsOption,
    JsonOption,
    ModelOption,
    RecipeOption,
    SetOption,
    meet_ranks,
    select_recipe,
)
from llmctl.recipes.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_TRACE = Path("llmctl-trace.json.gz")


def _workload(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Workload")


def _results(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=RESULTS)


def bench(
    recipe: RecipeOption = None,
    engine: EngineOption = None,
    model: ModelOption = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="auto, tensorrt, torch, or all.", rich_help_panel=PANEL)
    ] = None,
    overrides: SetOption = None,
    extra_options: ExtraOptionsOption = None,
    isl: Annotated[str | None, _workload("N", "Input tokens: N, uniform:LOW:HIGH or normal:MEAN:SD.")] = None,
    osl: Annotated[str | None, _workload("N", "Output tokens, written like --isl.")] = None,
    dataset: Annotated[str | None, _workload("FILE", "Prompts from a file, a folder or a hub set.")] = None,
    num_requests: Annotated[int | None, _workload("N", "How many requests.")] = None,
    prefix_len: Annotated[int | None, _workload("N", "Leading tokens that prompts share.")] = None,
    num_prefixes: Annotated[int | None, _workload("N", "How many different shared prefixes.")] = None,
    concurrency: Annotated[int | None, _workload("N", "The most requests in flight.")] = None,
    request_rate: Annotated[
        float | None, _workload("R", "Poisson arrivals a second; inf is all at once.")
    ] = None,
    temperature: Annotated[float | None, _workload("T", "Sample at this temperature.")] = None,
    top_k: Annotated[int | None, _workload("K", "Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, _workload("P", "Sample within this probability mass.")] = None,
    lora: Annotated[
        str | None, _workload("DIR", "Adapters to use in turn: a folder, or random:COUNT:RANK.")
    ] = None,
    seed: Annotated[int | None, _workload("N", "Fixes prompts, arrivals and sampling.")] = None,
    repeat: Annotated[int | None, _results("N", "Time the workload N times, and give the spread.")] = None,
    sweep: Annotated[
        list[str] | None, _results("KEY=A,B", "Vary a workload or recipe key. Repeatable.")
    ] = None,
    goodput: Annotated[
        list[str] | None, _results("NAME:MS", "A limit on ttft, tpot or e2e. Repeatable.")
    ] = None,
    baseline: Annotated[str | None, _results("transformers", "Also time this peer on the workload.")] = None,
    profile: Annotated[
        bool, _results(None, "Show where a step's time goes, and write a trace.", "--profile")
    ] = False,
    trace: Annotated[Path | None, _results("FILE", f"Profile into this file, not {DEFAULT_TRACE}.")] = None,
    require: RequireOption = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure throughput and latency. With no recipe or engine, use the engine last built here."""
    from llmctl.api import pipeline
    from llmctl.api.arguments import expecting_adapters
    from llmctl.bench.adapters import adapter_sources
    from llmctl.bench.gates import BENCH_METRICS, Gate
    from llmctl.bench.report import require_writable
    from llmctl.bench.sweep import conclude, parse_sweeps
    from llmctl.recipes.loader import load_recipe

    given = {
        "isl": isl,
        "osl": osl,
        "dataset": dataset,
        "num_requests": num_requests,
        "prefix_len": prefix_len,
        "num_prefixes": num_prefixes,
        "concurrency": concurrency,
        "request_rate": request_rate,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "lora": lora,
        "seed": seed,
        "repeat": repeat,
        **_goodput_limits(goodput or []),
    }
    values: dict[str, Any] = {f"bench.{key}": value for key, value in given.items() if value is not None}
    every_backend = (backend or "").lower() == "all"
    skipped: dict[str, str] = {}
    if every_backend:
        backend, (names, skipped) = None, _backends()
        sweep = [f"backend={','.join(names)}", *(sweep or [])]
    settings = parse_sweeps(sweep or [])
    fixed = {
        *values,
        *(name for name, value in (("backend", backend), ("model", model), ("recipe", recipe)) if value),
    }
    if both := fixed.intersection(settings[0]):
        raise InputError(
            f"{min(both).removeprefix('bench.')} is given by a flag and by --sweep; leave one out"
        )
    if request_rate == math.inf:
        values["bench.request_rate"] = None
    if dataset or "bench.dataset" in settings[0]:  # The recipe's lengths are meant for its own workload.
        kept = {override.partition("=")[0].strip() for override in overrides or ()}
        values = {**{key: None for key in ("bench.isl", "bench.osl") if key not in kept}, **values}
    if baseline is not None and baseline.lower() != "transformers":
        raise InputError(f"--baseline {baseline}: the only baseline is transformers")
    files = report_files(report)
    if trace := (trace.expanduser() if trace else DEFAULT_TRACE if profile else None):
        require_writable(trace)

    selected = {
        name: select_recipe(name, engine, model, backend, overrides, extra_options, or_last_built=True)
        for name in dict.fromkeys(setting.get("recipe", recipe) for setting in settings)
    }
    recipes = []
    for setting in settings:
        source, opened = selected[setting.get("recipe", recipe)]
        varied = [f"{key}={value}" for key, value in setting.items() if key != "recipe"]
        recipes.append(load_recipe(source, values=values, overrides=varied))
        meet_ranks(recipes[-1], opened)
    if baseline and any(each.bench.request_rate for each in recipes):
        raise InputError(
            "transformers' generate can't take requests as they arrive; leave out the request rate"
        )
    for number, each in enumerate(recipes):
        if each.bench.lora:
            if baseline:
                raise InputError("the baseline runs no adapters; leave out --baseline or --lora")
            adapter_sources(each.bench.lora)
            recipes[number] = expecting_adapters(each, opened)
    has_goodput = all(each.bench.goodput.model_dump(exclude_none=True) for each in recipes)
    flags = [
        flag
        for flag, on in (("--goodput", has_goodput), ("--baseline", baseline), ("--profile", trace))
        if on
    ]
    gates = [Gate.parse(text, BENCH_METRICS, flags) for text in require or ()]

    from llmctl.bench.workload import parse_request
    from llmctl.runtime.data.corpus import check_local

    for data, count in dict.fromkeys((each.bench.dataset, each.bench.num_requests) for each in recipes):
        if data:
            check_local(data, parse_request, count)

    from llmctl.bench.series import Case, run_series

    cases = [
        Case(each, setting, _numbered(trace, number) if trace and len(settings) > 1 else trace)
        for number, (each, setting) in enumerate(zip(recipes, settings, strict=True), start=1)
    ]
    runs = run_series(cases, lambda each: pipeline.engine_for(each, opened), baseline=bool(baseline))
    result = conclude(runs, gates, each_backend=every_backend)
    deliver({**result, "skipped": skipped} if skipped else result, files, as_json)


def _goodput_limits(texts: list[str]) -> dict[str, str]:
    limits = {}
    for pair in re.split(r"[,\s]+", " ".join(texts).strip()) if texts else ():
        match = re.fullmatch(r"(ttft|tpot|e2e)l?(?:_ms)?[:=](.+)", pair.lower())
        if not match:
            raise InputError(
                f"--goodput {pair}: expected ttft, tpot or e2e and milliseconds, such as ttft:200"
            )
        limits[f"goodput.{match[1]}_ms"] = match[2]
    return limits


def _backends() -> tuple[list[str], dict[str, str]]:
    """The back ends that this machine has, and why it lacks any other."""
    from llmctl.runtime.backends.device import default_device
    from llmctl.runtime.host import machine

    if default_device().type != "cuda":
        reason = "it needs an NVIDIA GPU"
    elif not (machine.version_of(machine.RTX) or machine.version_of(machine.FULL)):
        reason = "it is not installed"
    else:
        return ["tensorrt", "torch"], {}
    logger.warning("Leaving out the tensorrt back end: %s", reason)
    return ["torch"], {"tensorrt": reason}


def _numbered(path: Path, number: int) -> Path:
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}-{number}{dot}{suffixes}")
