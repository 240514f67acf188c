"""Writing a report in the format that its file's extension names."""

import csv
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from llmctl.bench.report import Report, flatten, require_writable, write_whole
from llmctl.bench.tables import printable, tables_of
from llmctl.recipes.errors import InputError


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--report {path}: the name must end in one of {', '.join(_FORMATS)}")
    require_writable(path)


def write_report(report: Report, path: Path) -> None:
    write_whole(path, _FORMATS[path.suffix.lower()](report).encode())


def _json(report: Report) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _rows(report: Report) -> list[dict[str, Any]]:
    """A row for each run, or for each metric of a comparison."""
    if report["kind"] == "compare":
        verdicts = [{"met": gate["met"]} for gate in report["gates"]] or [{}] * len(report["changes"])
        return [{**change, **verdict} for change, verdict in zip(report["changes"], verdicts, strict=True)]
    return [
        {**flatten(run), **{f"gate.{gate['gate']}": gate["met"] for gate in run.get("gates", ())}}
        for run in report.get("runs", [report])
    ]


def _csv(report: Report) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(
            value
        )  # Else it is a formula.

    rows, out = _rows(report), io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(out).writerows([map(cell, names), *([cell(row.get(name)) for name in names] for row in rows)])
    return out.getvalue()


def _markdown(report: Report) -> str:
    def line(cells: Any) -> str:
        return "| " + " | ".join(map(escaped, cells)) + " |"

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~#$@]|(?<![a-zA-Z\d])_|_(?![a-zA-Z\d])|:(?=//)", r"\\\g<0>", text)

    lines = [f"# llmctl {report['kind']}"]
    for table in tables_of(report):
        rule = "| --- |" + (" ---: |" * (len(table.header) - 1) or " --- |")
        lines += [
            "",
            f"## {escaped(table.title)}",
            "",
            line(table.header or ("", "")),
            rule,
            *map(line, table.rows),
        ]
    if versions := report.get("versions"):
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        lines += ["", escaped(f"{report['created']}; {listed}")]
    return "\n".join(lines) + "\n"


def _junit(report: Report) -> str:
    """A test case for each gate, or a single passing one, with the metrics as properties."""
    name = f"llmctl.{report['kind']}"
    gates = report.get("gates") or [{"gate": "completed", "met": True, "detail": "no gate was given"}]
    counts = {
        "tests": str(len(gates)),
        "failures": str(sum(not gate["met"] for gate in gates)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=name, time=f"{report.get('duration_s', 0):.3f}"
    )
    properties = ElementTree.SubElement(suite, "properties")
    for key, value in flatten(report).items():
        if value is not None:
            ElementTree.SubElement(properties, "property", name=printable(key), value=printable(str(value)))
    for gate in gates:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(gate["gate"]))
        if not gate["met"]:
            ElementTree.SubElement(case, "failure", message=printable(gate["detail"]))
        ElementTree.SubElement(case, "system-out").text = printable(gate["detail"])
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _html(report: Report) -> str:
    from llmctl.bench.page import render_page

    return render_page(report)


_FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": _json,
    ".csv": _csv,
    ".md": _markdown,
    ".xml": _junit,
    ".html": _html,
}
