"""`llmctl compare`."""

from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.measure_output import OutputFlags


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="The report to hold the new one to.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The report to judge.")],
    max_regression: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit 3 if a metric is worse by more, beyond its noise."),
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Judge only this metric. Repeatable.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Compare although device or workload differ.")
    ] = False,
    *,
    output: OutputFlags,
) -> None:
    """Compare two reports of `bench` or `eval`."""
    from llmctl.bench.compare import compare_files

    output.check({"the old report": old, "the new report": new})
    output.deliver(compare_files(old, new, max_regression, metric or (), force=force))
