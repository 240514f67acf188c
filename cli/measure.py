"""`llmctl bench`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.measure_output import RESULTS, OutputFlags, RequireOption
from llmctl.cli.options import PANEL, RecipeFlags

DEFAULT_TRACE = Path("llmctl-trace.json.gz")


def _workload(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Workload")


def _results(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=RESULTS)


def _server(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Server")


@dataclass(frozen=True)
class BenchRecipeFlags(RecipeFlags):
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="auto, tensorrt, torch, or all.", rich_help_panel=PANEL)
    ] = None


@dataclass(frozen=True)
class WorkloadFlags:
    """Each is named like its key in a recipe's `bench` section."""

    isl: Annotated[str | None, _workload("N", "Input tokens: N, uniform:LOW:HIGH or normal:MEAN:SD.")] = None
    osl: Annotated[str | None, _workload("N", "Output tokens, written like --isl.")] = None
    dataset: Annotated[str | None, _workload("FILE", "Prompts from a file, a folder or a hub set.")] = None
    num_requests: Annotated[int | None, _workload("N", "How many requests.")] = None
    prefix_len: Annotated[int | None, _workload("N", "Leading tokens that prompts share.")] = None
    num_prefixes: Annotated[int | None, _workload("N", "How many different shared prefixes.")] = None
    concurrency: Annotated[int | None, _workload("N", "The most requests in flight.")] = None
    request_rate: Annotated[
        float | None, _workload("R", "Poisson arrivals a second; inf is all at once.")
    ] = None
    temperature: Annotated[float | None, _workload("T", "Sample at this temperature.")] = None
    top_k: Annotated[int | None, _workload("K", "Sample among the K likeliest tokens.")] = None
    top_p: Annotated[float | None, _workload("P", "Sample within this probability mass.")] = None
    lora: Annotated[
        str | None, _workload("DIR", "Adapters to use in turn: a folder, or random:COUNT:RANK.")
    ] = None
    seed: Annotated[int | None, _workload("N", "Fixes prompts, arrivals and sampling.")] = None
    repeat: Annotated[int | None, _results("N", "Time the workload N times, and give the spread.")] = None


@dataclass(frozen=True)
class MeasureFlags:
    sweep: Annotated[list[str] | None, _results("KEY=A,B", "Vary a workload or recipe key. Repeatable.")] = (
        None
    )
    goodput: Annotated[list[str] | None, _results("NAME:MS", "A limit on ttft, tpot or e2e. Repeatable.")] = (
        None
    )
    baseline: Annotated[str | None, _results("transformers", "Also time this peer on the workload.")] = None
    profile: Annotated[
        bool, _results(None, "Show where a step's time goes, and write a trace.", "--profile")
    ] = False
    trace: Annotated[Path | None, _results("FILE", f"Profile into this file, not {DEFAULT_TRACE}.")] = None
    require: RequireOption = None


@dataclass(frozen=True)
class UrlFlags:
    url: Annotated[str | None, _server("URL", "Measure this OpenAI-compatible server.", "--url")] = None
    api_key: Annotated[str | None, _server("KEY", "Its key. Default: LLMCTL_API_KEY.")] = None
    served_model_name: Annotated[str | None, _server("NAME", "Which of its models. Default: the first.")] = (
        None
    )


def bench(
    source: BenchRecipeFlags,
    workload: WorkloadFlags,
    server: UrlFlags,
    flags: MeasureFlags,
    output: OutputFlags,
) -> None:
    """Measure throughput and latency. With no recipe, engine or URL, use the engine last built here."""
    from llmctl.api.benchmark import benchmark

    trace = flags.trace or (DEFAULT_TRACE if flags.profile else None)
    output.check({"the trace": trace, "the data set": workload.dataset})
    report = benchmark(
        source.selection(),
        vars(workload),
        sweeps=flags.sweep or (),
        goodput=flags.goodput or (),
        require=flags.require or (),
        baseline=flags.baseline,
        trace=trace,
        **vars(server),
    )
    output.deliver(report)
