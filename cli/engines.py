"""`inspect` and `doctor`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.options import JsonOption
from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.host.terminal import printable


def inspect(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An engine folder.")],
    as_json: JsonOption = False,
) -> None:
    """Show what an engine is, and verify its files."""
    from llmctl.runtime.engine.diagnosis import describe_engine

    _show(describe_engine(folder), as_json)


SelfTestOption = Annotated[
    bool, typer.Option("--self-test", help="Also run every kernel and both back ends against references.")
]


def doctor(as_json: JsonOption = False, self_test: SelfTestOption = False) -> None:
    """Show this machine's GPU and libraries, and what will work here."""
    from llmctl.runtime.engine.diagnosis import describe_machine

    report, results = describe_machine(), []
    if self_test:
        from llmctl.api.self_test import run

        results = run.self_test()
    if as_json and results:
        report["self_test"] = [result._asdict() for result in results]
    if not as_json:
        report["works"] = {
            task: "yes" if it["ok"] else f"no: {it['reason']}" for task, it in report["works"].items()
        }
    _show(report, as_json)
    if results and not as_json:
        rows = [("check", "outcome", "detail"), ("---",) * 3, *results]
        print(
            "",
            *(printable(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |") for row in rows),
            sep="\n",
        )
    if failed := [result.check for result in results if result.outcome == "FAILED"]:
        raise LlmctlError(f"the self-test failed: {', '.join(failed)}; please report it with this output")


def _show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column(style="bold"), Column(overflow="fold"), show_header=False, box=None, pad_edge=False)
    for key, value in report.items():
        lines = (
            [f"{name}: {_text(part)}" for name, part in value.items()]
            if isinstance(value, dict)
            else [_text(value)]
        )
        table.add_row(key, printable("\n".join(lines)))
    Console(markup=False, emoji=False, highlight=False).print(table)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    return "none" if value is None else str(value)
