"""What `bench`, `eval` and `compare` share: their gate and report flags, and how a result is shown."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.options import JsonOption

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


@dataclass(frozen=True)
class OutputFlags:
    report: ReportOption = None
    as_json: JsonOption = False

    def check(self, in_use: Mapping[str, str | Path | None]) -> None:
        """Refuse, before the work, a report that can't be saved or would replace one of `in_use`."""
        from llmctl.bench.report_files import check_destination

        for file in self.report or ():
            check_destination(file, in_use)

    def deliver(self, report: dict[str, Any]) -> None:
        """Show and save the result, and only then fail on its gates."""
        from llmctl.bench.gates import enforce
        from llmctl.bench.report_files import write_reports

        try:
            if self.as_json:
                print(json.dumps(report, allow_nan=False))
            else:
                print_tables(report)
        finally:
            write_reports(report, self.report or ())
        enforce(report)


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
