"""The Jinja template of a report's page."""

TEMPLATE = """\
{% macro grid_of(tables, recipe) %}
<div class="grid">
{% for table in tables %}
<section class="{{ 'wide' if table.header and table.header[0] not in ('ms', '') }}">
<h2>{{ table.title }}</h2>
<table class="{{ 'numbers' if table.header else 'facts' }}">
{% if table.header %}<tr>{% for name in table.header %}<th>{{ name }}</th>{% endfor %}</tr>{% endif %}
{% for row in table.rows %}
<tr class="{{ row[-1] if table.header and row[-1] in ('best', 'misses', 'failed') }}">
{%- for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
</section>
{% endfor %}
{% if recipe %}<section><h2>Recipe</h2><pre class="recipe">{{ recipe }}</pre></section>{% endif %}
</div>
{% endmacro %}
{% macro key(colour) %}<span class="key" style="color: {{ colour }}">&#9632;</span>{% endmacro %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
:root { color-scheme: light dark; --rule: #8884; --alarm: #c62828; }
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
.numbers td:first-child { min-width: 9rem; }
tr.best { font-weight: 600; background: #1a7f3726; }
tr:is(.misses, .failed) td:last-child { color: var(--alarm); }
.verdict { padding: .5rem .8rem; border-radius: 4px; color: white; background: #1a7f37; }
.verdict.failed { background: #c62828; }
figure { margin: 1rem 0 .5rem; }
figcaption { font-weight: 600; }
svg text { font-size: 12px; fill: currentColor; }
.tag { text-anchor: middle; stroke: Canvas; stroke-width: 2px; paint-order: stroke; }
.legend { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: 13px; overflow-wrap: anywhere; }
.limit { stroke: var(--alarm); stroke-dasharray: 5 4; }
.faint { opacity: .7; font-size: 13px; }
.bar { width: 35%; font-size: 0; vertical-align: middle; }
.bar i { display: inline-block; height: 14px; }
.part { white-space: nowrap; margin-right: .6rem; }
.recipe { margin: 0; padding: .5rem .8rem; font-size: 12px; background: #8881; }
footer { margin-top: 2rem; font-size: 13px; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
@media (prefers-color-scheme: dark) {
  :root { --alarm: #ff7b72; }
  circle, polyline, text[style], .key, .bar { filter: brightness(1.3); }
}
@media (max-width: 520px) {
  .facts td { display: block; width: auto; padding: 0 0 .25rem; }
  .facts td:first-child { padding: .25rem 0 0; font-weight: 600; }
  .facts td:not(:last-child) { border: 0; }
  svg text { font-size: 14px; }
}
</style>
<h1>{{ title }}</h1>
{% if failed %}
<p class="verdict failed">{{ failed }} of {{ report.gates | length }} gates not met</p>
{% elif report.gates %}
<p class="verdict">Every gate was met</p>
{% endif %}
{{ grid_of(tables, report.recipe_text) }}
{% for heading, charts in sections.items() %}
{% if heading %}<h2>{{ heading }}</h2>{% endif %}
<div class="grid">
{% for chart in charts %}
{% set x, y = chart.x, chart.y %}
<figure>
<figcaption>{{ chart.title }}</figcaption>
<svg viewBox="0 -6 480 278" role="img" aria-label="{{ chart.title }}">
{% for tick in y.ticks %}
<path d="M{{ x.start }} {{ y.at(tick) }}H{{ x.end }}" stroke="#8884"/>
<text x="{{ x.start - 8 }}" y="{{ y.at(tick) + 4 }}" text-anchor="end">{{ '{:,.8g}'.format(tick) }}</text>
{% endfor %}
{% for tick in x.ticks %}
<text x="{{ x.at(tick) }}" y="{{ y.start + 18 }}" text-anchor="middle">{{ '{:,.8g}'.format(tick) }}</text>
{% endfor %}
<text x="{{ (x.start + x.end) / 2 }}" y="267" text-anchor="middle">{{ x.name }}</text>
<text transform="translate(12 {{ (y.start + y.end) / 2 }}) rotate(-90)" text-anchor="middle">
{{ y.name }}</text>
{% if y.limit is not none %}
<path class="limit" d="M{{ x.start }} {{ y.at(y.limit) }}H{{ x.end }}"/>
<text x="{{ x.start + 4 }}" y="{{ y.at(y.limit) - 4 }}">limit</text>
{% endif %}
{% if x.limit is not none %}
<path class="limit" d="M{{ x.at(x.limit) }} {{ y.start }}V{{ y.end }}"/>
{% endif %}
{% for points in chart.lines.values() %}
{% set colour, shift = colours[loop.index0 % colours | length], loop.cycle(16, -7) %}
{% if chart.joined %}
<polyline fill="none" stroke="{{ colour }}" stroke-width="2"
  points="{% for point in points %}{{ x.at(point.x) }},{{ y.at(point.y) }} {% endfor %}"/>
{% endif %}
{% for point in points %}
{% set left, top = x.at(point.x), y.at(point.y) %}
<circle cx="{{ left }}" cy="{{ top }}" r="{{ 7 if point.best else 3 if chart.joined else 4 }}"
  fill="{{ colour }}" fill-opacity="{{ 0 if point.hollow else 1 }}" stroke="{{ colour }}" stroke-width="1.5">
<title>{{ point.tip }}</title></circle>
{% if chart.joined %}
<text x="{{ left - 6 }}" y="{{ top + shift }}" text-anchor="end" style="fill: {{ colour }}">
{{ point.text }}{{ ' best' if point.best }}</text>
{% endif %}
{% endfor %}
{% endfor %}
{% for point in chart.lines.values() | sum(start=[]) if not chart.joined and (point.best or point.text) %}
<text class="tag" x="{{ x.at(point.x) }}" y="{{ y.at(point.y) - 10 }}">{{ point.text or 'best' }}</text>
{% endfor %}
</svg>
<div class="legend">
{% for name in chart.lines %}
{% if name %}
<span>{{ key(colours[loop.index0 % colours | length]) }} {{ name }}</span>
{% endif %}
{% endfor %}
<span class="faint">{{ chart.note }}</span>
</div>
</figure>
{% endfor %}
</div>
{% endfor %}
{% if bars %}
{% set shades = "#3d5a80", "#c9a227", "#8fa9bd" %}
<h2>Memory</h2>
<table class="facts">
{% for bar in bars %}
<tr><td>{{ bar.name }}</td><td class="bar">
{% for text, size in bar.parts.items() %}
<i title="{{ text }}" style="width: {{ (100 * size / longest_bar) | round(2, 'floor') }}%;
  background: {{ loop.cycle(*shades) }}"></i>
{%- endfor %}
</td><td><small>
{% for text in bar.parts %}
<span class="part">{{ key(loop.cycle(*shades)) }} {{ text }}</span>
{% endfor %}
</small></td></tr>
{% endfor %}
</table>
{% endif %}
{{ grid_of(later_tables, '') }}
{% if report.versions %}
<footer>
<p>{{ report.created -}}
{% for name, version in report.versions.items() %}; {{ name }} {{ version }}{% endfor %}</p>
{% if report.recipe %}
<details><summary>Recipe</summary><pre>{{ report.recipe | tojson(2) }}</pre></details>
{% endif %}
</footer>
{% endif %}
</html>
"""
