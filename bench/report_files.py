"""Writing a report as the kind of file that its name's extension asks for."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from llmctl.bench.cells import cell_text
from llmctl.bench.gates import failures_of
from llmctl.bench.page import render_page
from llmctl.bench.report import Report, flatten, require_writable, write_whole
from llmctl.bench.tables import tables_of
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import expand_path

logger = logging.getLogger(__name__)


def check_destination(path: Path, in_use: Mapping[str, str | Path | None]) -> None:
    """`in_use` holds the other files of the command, each under a description."""
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(f"--report {path}: the name must end in one of {', '.join(_RENDERERS)}")
    require_writable(path := expand_path(path))
    for what, other in in_use.items():
        if other and os.path.realpath(expand_path(other)) == os.path.realpath(path):
            raise InputError(f"--report would overwrite {other}, which is {what}; choose another name")


def write_reports(report: Report, paths: Sequence[Path]) -> None:
    """Write as many of the files as can be written, and then name the others."""
    problems = []
    for path in paths:
        try:
            write_whole(expand_path(path), _RENDERERS[path.suffix.lower()](report).encode())
        except InputError as error:
            problems.append(str(error))
        else:
            logger.info("Wrote %s", path)
    if problems:
        raise InputError("\n".join(problems))


def _json(report: Report) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _rows(report: Report) -> list[dict[str, Any]]:
    """A row for each run or trial, or for each metric of a comparison."""
    if report["kind"] == "compare":
        verdicts = [{"met": gate["met"]} for gate in report["gates"]] or [{}] * len(report["changes"])
        return [{**change, **verdict} for change, verdict in zip(report["changes"], verdicts, strict=True)]
    return [
        {**flatten(run), **{f"gate.{gate['gate']}": gate["met"] for gate in run.get("gates", ())}}
        for run in report.get("trials") or report.get("runs", [report])
    ]


def _csv(report: Report) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return "'" * is_formula + cell_text(value)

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
    """A test case for each gate and each failed part, or one that passes. The metrics are properties."""
    name = f"llmctl.{report['kind']}"
    failed = [{"gate": part, "met": False, "detail": reason} for part, reason in failures_of(report)]
    completed = {"gate": "completed", "met": True, "detail": "no gate was given"}
    gates: list[dict[str, Any]] = [*report.get("gates", ()), *failed] or [completed]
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
            ElementTree.SubElement(properties, "property", name=cell_text(key), value=cell_text(str(value)))
    for gate in gates:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=cell_text(gate["gate"]))
        if not gate["met"]:
            ElementTree.SubElement(case, "failure", message=cell_text(gate["detail"]))
        ElementTree.SubElement(case, "system-out").text = cell_text(gate["detail"])
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


_RENDERERS: dict[str, Callable[[Report], str]] = {
    ".json": _json,
    ".csv": _csv,
    ".md": _markdown,
    ".xml": _junit,
    ".html": render_page,
}
