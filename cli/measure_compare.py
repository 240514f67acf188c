"""`llmctl compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.measure_output import ReportOption, deliver, report_files
from llmctl.cli.options import JsonOption
from llmctl.recipes.errors import InputError


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="The report to hold the new one to.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The report to judge.")],
    max_regression: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit 3 if a metric is worse by more, beyond its spread."),
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Judge only this metric. Repeatable.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Compare although device or workload differ.")
    ] = False,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two reports of `bench` or `eval`."""
    from llmctl.bench import compare as comparison
    from llmctl.bench.report import read_report

    if max_regression is not None and not 0 <= max_regression < math.inf:
        raise InputError(f"--max-regression must be a percentage of 0 or more, not {max_regression}")
    files = report_files(report)
    if read := {old.expanduser().resolve(), new.expanduser().resolve()} & {file.resolve() for file in files}:
        raise InputError(
            f"--report would overwrite {read.pop()}, which is being compared; choose another name"
        )
    result = comparison.compare(read_report(old), read_report(new), max_regression, metric or (), force=force)
    deliver(result, files, as_json)
