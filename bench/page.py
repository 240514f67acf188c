"""A report as one HTML file with inline SVG: no script, and nothing to fetch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from llmctl.bench.cells import cell_text, number
from llmctl.bench.report import Report
from llmctl.bench.sweep import label
from llmctl.bench.tables import LATENCY_NAMES, tables_of

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1", "#7f7f7f")
_PERCENTILES = {"min": 0, "p25": 25, "p50": 50, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_LOAD_KEYS = ("bench.concurrency", "bench.request_rate")
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 450, 16, 230


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str
    text: str = ""
    best: bool = False


@dataclass(frozen=True)
class Axis:
    """From zero to a round number, drawn between two pixel positions."""

    name: str
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def reaching(cls, name: str, highest: float, start: float, end: float) -> "Axis":
        highest = highest or 1.0
        unit = 10 ** math.floor(math.log10(highest / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= highest)
        return cls(name, [step * index for index in range(math.ceil(highest / step) + 1)], start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.ticks[-1], 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[Point]]

    @classmethod
    def of(cls, title: str, x_name: str, y_name: str, lines: dict[str, list[Point]]) -> "Chart":
        points = [point for line in lines.values() for point in line]
        x = Axis.reaching(x_name, max(point.x for point in points), _LEFT, _RIGHT)
        return cls(title, x, Axis.reaching(y_name, max(point.y for point in points), _BOTTOM, _TOP), lines)


def render_page(report: Report) -> str:
    runs = report.get("runs", [report]) if report["kind"] == "bench" else []
    sections = {
        "Throughput against latency": [_curve(runs, "tpot_ms", "p50"), _curve(runs, "ttft_ms", "p99")],
        "Latency by percentile": [_percentiles(runs, metric) for metric in LATENCY_NAMES],
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_TEMPLATE).render(
        report=report,
        title=cell_text(f"llmctl {report['kind']}" + (f": {report['model']}" if "model" in report else "")),
        failed=sum(not gate["met"] for gate in report.get("gates", ())),
        tables=tables_of(report),
        sections={
            title: drawn for title, charts in sections.items() if (drawn := list(filter(None, charts)))
        },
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


_TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
:root { color-scheme: light dark; --rule: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; }
h2 { font-size: 1.05rem; margin: 1.6rem 0 .4rem; overflow-wrap: anywhere; }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 2rem; }
section { overflow-x: auto; }
.wide { grid-column: 1 / -1; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .5rem; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
td + td { overflow-wrap: anywhere; }
.numbers :is(td + td, th + th) { text-align: right; white-space: nowrap; }
.verdict { padding: .5rem .8rem; border-radius: 4px; color: white; background: #1a7f37; }
.verdict.failed { background: #c62828; }
figure { margin: .5rem 0; }
svg text { font-size: 12px; fill: currentColor; }
.legend { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: 13px; overflow-wrap: anywhere; }
footer { margin-top: 2rem; font-size: 13px; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
</style>
<h1>{{ title }}</h1>
{% if failed %}
<p class="verdict failed">{{ failed }} of {{ report.gates | length }} gates not met</p>
{% elif report.gates %}
<p class="verdict">Every gate was met</p>
{% endif %}
<div class="grid">
{% for table in tables %}
<section class="{{ 'wide' if table.header and table.header[0] not in ('ms', '') }}">
<h2>{{ table.title }}</h2>
<table class="{{ 'numbers' if table.header }}">
{% if table.header %}<tr>{% for name in table.header %}<th>{{ name }}</th>{% endfor %}</tr>{% endif %}
{% for row in table.rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
</section>
{% endfor %}
</div>
{% for heading, charts in sections.items() %}
<h2>{{ heading }}</h2>
<div class="grid">
{% for chart in charts %}
{% set x, y = chart.x, chart.y %}
<figure>
<figcaption>{{ chart.title }}</figcaption>
<svg viewBox="0 0 480 272" role="img" aria-label="{{ chart.title }}">
{% for tick in y.ticks %}
<path d="M{{ x.start }} {{ y.at(tick) }}H{{ x.end }}" stroke="#8884"/>
<text x="{{ x.start - 8 }}" y="{{ y.at(tick) + 4 }}" text-anchor="end">{{ '{:,.8g}'.format(tick) }}</text>
{% endfor %}
{% for tick in x.ticks %}
<text x="{{ x.at(tick) }}" y="{{ y.start + 18 }}" text-anchor="middle">{{ '{:,.8g}'.format(tick) }}</text>
{% endfor %}
<text x="{{ (x.start + x.end) / 2 }}" y="267" text-anchor="middle">{{ x.name }}</text>
<text transform="translate(12 {{ (y.start + y.end) / 2 }}) rotate(-90)">{{ y.name }}</text>
{% for points in chart.lines.values() %}
{% set colour, shift = colours[loop.index0 % colours | length], loop.cycle(16, -7) %}
<polyline fill="none" stroke="{{ colour }}" stroke-width="2"
  points="{% for point in points %}{{ x.at(point.x) }},{{ y.at(point.y) }} {% endfor %}"/>
{% for point in points %}
{% set left, top = x.at(point.x), y.at(point.y) %}
<circle cx="{{ left }}" cy="{{ top }}" r="{{ 6 if point.best else 3 }}" fill="{{ colour }}">
<title>{{ point.tip }}</title></circle>
<text x="{{ left - 6 }}" y="{{ top + shift }}" text-anchor="end" style="fill: {{ colour }}">
{{ point.text }}{{ ' best' if point.best }}</text>
{% endfor %}
{% endfor %}
</svg>
<div class="legend">
{% for name in chart.lines %}
{% if name %}
<span><span style="color: {{ colours[loop.index0 % colours | length] }}">&#9632;</span> {{ name }}</span>
{% endif %}
{% endfor %}
</div>
</figure>
{% endfor %}
</div>
{% endfor %}
{% if report.versions %}
<footer>
<p>{{ report.created -}}
{% for name, version in report.versions.items() %}; {{ name }} {{ version }}{% endfor %}</p>
<details><summary>Recipe</summary><pre>{{ report.recipe | tojson(2) }}</pre></details>
</footer>
{% endif %}
</html>
"""
