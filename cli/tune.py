"""`llmctl tune`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.measure import WorkloadFlags
from llmctl.cli.measure_output import OutputFlags
from llmctl.cli.options import RecipeFlags


def _search(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Search")


def _accuracy(metavar: str, text: str, **bounds: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Accuracy", **bounds)


@dataclass(frozen=True)
class SearchFlags:
    require: Annotated[
        list[str] | None, _search("'METRIC<=X'", "A limit on speed or accuracy. Repeatable.")
    ] = None
    maximize: Annotated[str | None, _search("METRIC", "What to raise. Default: output_tokens_per_s.")] = None
    minimize: Annotated[str | None, _search("METRIC", "What to lower instead.")] = None
    budget: Annotated[float, _search("SECONDS", "How long to search and check.")] = 600
    sweep: Annotated[list[str] | None, _search("KEY=A,B", "Try only these values of a key. Repeatable.")] = (
        None
    )
    goodput: Annotated[
        list[str] | None, _search("NAME:MS", "What counts towards goodput_per_s. Repeatable.")
    ] = None


@dataclass(frozen=True)
class AccuracyFlags:
    eval_dataset: Annotated[str | None, _accuracy("D", "Texts to measure on. Default: cnn_dailymail.")] = None
    eval_samples: Annotated[
        int | None, _accuracy("N", "How many. Default: 128 on a GPU, 16 on a CPU.", min=2, max=10**9)
    ] = None
    reference: Annotated[
        str | None, _accuracy("NAME_OR_DIR", "The unquantized model, if the recipe's is not.")
    ] = None


def tune(
    source: RecipeFlags,
    workload: WorkloadFlags,
    search: SearchFlags,
    accuracy: AccuracyFlags,
    results: OutputFlags,
    output: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The recipe to write. Without --report, a page goes beside it."),
    ],
) -> None:
    """Measure precisions and run-time settings, and write the best recipe that meets your limits."""
    from llmctl.api.tuning import command
    from llmctl.api.tuning.texts import AccuracyOptions

    results = replace(results, report=results.report or [Path(output.parent, f"{output.stem}.html")])
    results.check({"the data set": workload.dataset, "the data set to evaluate on": accuracy.eval_dataset})
    options = command.SearchOptions(**vars(search)), AccuracyOptions(**vars(accuracy))
    results.deliver(command.tune(source.selection(), vars(workload), *options, output))
