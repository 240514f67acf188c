"""A report as one HTML file with inline SVG: no script, and nothing to fetch."""

from collections.abc import Sequence

import jinja2

from llmctl.bench.cells import Table, cell_text, number
from llmctl.bench.charts import Chart, Point
from llmctl.bench.page_template import TEMPLATE
from llmctl.bench.report import Report
from llmctl.bench.sweep import label
from llmctl.bench.tables import LATENCY_NAMES, tables_of
from llmctl.bench.tune_charts import charts_of, memory_of

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1", "#7f7f7f")
_PERCENTILES = {"min": 0, "p25": 25, "p50": 50, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_LOAD_KEYS = ("bench.concurrency", "bench.request_rate")


def render_page(report: Report) -> str:
    """Tables and then charts. A search's page opens with its winner and its charts."""
    runs, tables = report.get("runs", [report]) if report["kind"] == "bench" else [], tables_of(report)
    sections = {
        "Throughput against latency": [_curve(runs, "tpot_ms", "p50"), _curve(runs, "ttft_ms", "p99")],
        "Latency by percentile": [_percentiles(runs, metric) for metric in LATENCY_NAMES],
    }
    later, bars = [], []
    if report["kind"] == "tune":
        sections, bars = {"": list(charts_of(report))}, memory_of(report)
        named = {table.title: table for table in tables}
        result = named.get("Winner") or named["Nearest"]
        gates = named["Gates"].rows if "Gates" in named else []
        tables = [Table(result.title, [*result.rows[:2], *gates, *result.rows[2:]])]
        later = [
            named[title] for title in ("Precisions", "Search", "Trials", "Failed trials") if title in named
        ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(TEMPLATE).render(
        report=report,
        title=cell_text(f"llmctl {report['kind']}" + (f": {report['model']}" if "model" in report else "")),
        failed=sum(not gate["met"] for gate in report.get("gates", ())),
        tables=tables,
        sections={
            title: drawn for title, charts in sections.items() if (drawn := list(filter(None, charts)))
        },
        bars=bars,
        longest_bar=max((sum(bar.parts.values()) for bar in bars), default=0),
        later_tables=later,
        colours=_COLOURS,
    )


def _curve(runs: Sequence[Report], metric: str, statistic: str) -> Chart | None:
    """A line through the runs that differ only in their load."""
    lines: dict[str, list[Point]] = {}
    for run in runs:
        setting, throughput, latency = (
            run.get("setting", {}),
            run["output_tokens_per_s"],
            run[metric][statistic],
        )
        if latency is not None:
            name = cell_text(label({key: value for key, value in setting.items() if key not in _LOAD_KEYS}))
            load = cell_text(" ".join(setting[key] for key in _LOAD_KEYS if key in setting))
            tip = cell_text(f"{label(setting)} {number(throughput)} tokens/s, {number(latency)} ms".strip())
            lines.setdefault(name, []).append(Point(throughput, latency, tip, load, run.get("best", False)))
    title = f"{LATENCY_NAMES[metric]}, {statistic}"
    return Chart.of(title, "output tokens/s", "ms", lines) if lines else None


def _percentiles(runs: Sequence[Report], metric: str) -> Chart | None:
    lines = {
        cell_text(label(run.get("setting", {}))): [
            Point(at, run[metric][name], f"{name}: {number(run[metric][name])} ms")
            for name, at in _PERCENTILES.items()
        ]
        for run in runs
        if run[metric]["p50"] is not None
    }
    return Chart.of(LATENCY_NAMES[metric], "percentile", "ms", lines) if lines else None
