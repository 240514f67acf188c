"""A table of plain text, and how values are written in its cells."""

import unicodedata
from dataclasses import dataclass

from llmctl.bench.report import Report


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]
    header: tuple[str, ...] = ()
    """With a header, every column but the first holds numbers. Without, rows are a name and a value."""


def cell_text(text: str) -> str:
    """Every invisible character spelled out, line ends too, so that a name can't break out of its cell."""
    hidden = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if 0 < abs(value) < 1 else f"{value:.2f}"


def precision_text(report: Report) -> str:
    algo, cache = report["quantization"], report["cache_dtype"]
    weights = report["dtype"] if algo == "none" else algo.upper().replace("_", " ")
    return f"{weights} weights, {'FP8' if cache.startswith('float8') else cache} KV cache"
