"""What `bench`, `eval` and `compare` share: their gate and report flags, and how a result is shown."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

logger = logging.getLogger(__name__)

RESULTS = "Results"

RequireOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'METRIC>=X'", help="Exit 3 unless this holds. Repeatable.", rich_help_panel=RESULTS
    ),
]
ReportOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="Write .json, .csv, .md, JUnit .xml or .html. Repeatable.",
        rich_help_panel=RESULTS,
    ),
]


def report_files(paths: list[Path] | None) -> list[Path]:
    from llmctl.bench.report_files import check_destination

    files = [path.expanduser() for path in paths or ()]
    for file in files:
        check_destination(file)
    return files


def print_tables(report: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from llmctl.bench.tables import tables_of

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for part in tables_of(report):
        table = Table(box=box.ROUNDED, show_header=bool(part.header))
        for index, name in enumerate(part.header or ("", "")):
            numbers = bool(index and part.header)
            table.add_column(name, justify="right" if numbers else "left", overflow="fold", no_wrap=numbers)
        for row in part.rows:
            table.add_row(*row)
        console.print(part.title, style="bold")
        console.print(table)


def deliver(report: dict[str, Any], files: list[Path], as_json: bool) -> None:
    """Show and save the result, and only then fail on its gates."""
    from llmctl.bench.gates import enforce
    from llmctl.bench.report_files import write_report

    try:
        if as_json:
            print(json.dumps(report, allow_nan=False))
        else:
            print_tables(report)
    finally:
        for file in files:
            write_report(report, file)
            logger.info("Wrote %s", file)
    enforce(report)
