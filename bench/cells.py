"""A table of plain text, and how values are written in its cells."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from llmctl.bench.report import Report

SIMULATED = "A CPU only simulates low precision, so speeds here say nothing of a GPU's."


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


def figure(metric: str, value: float | None) -> str:
    """A ratio is near 1, and needs more digits."""
    return f"{value:.4f}" if value is not None and metric == "perplexity_ratio" else number(value)


def precision_text(report: Report) -> str:
    algo, cache = report["quantization"], report["cache_dtype"]
    weights = report["dtype"] if algo == "none" else algo.upper().replace("_", " ")
    return f"{weights} weights, {'FP8' if cache.startswith('float8') else cache} KV cache"


def workload_rows(workload: Report) -> Iterator[list[str]]:
    def lengths(key: str) -> str:
        low, mean, high = (workload[key][name] for name in ("min", "mean", "max"))
        return f"{low:,}" if low == high else f"{mean:,.0f} ({low:,} to {high:,})"

    source = workload["dataset"] or "random ids"
    if workload["prefix_len"]:
        source += f" sharing {workload['num_prefixes']} x {workload['prefix_len']:,} prefix tokens"
    load = [
        f"Poisson arrivals at {workload['request_rate']:g}/s" if workload["request_rate"] else "",
        f"concurrency {workload['concurrency']:,}" if workload["concurrency"] else "",
    ]
    sampling = [
        f"{key} {workload[key]:g}" for key in ("temperature", "top_k", "top_p") if workload[key] is not None
    ]
    yield [
        "Requests",
        f"{workload['num_requests']:,} of {source}, {', '.join(filter(None, load)) or 'all at once'}",
    ]
    yield ["Tokens", f"{lengths('input_lengths')} in, {lengths('output_lengths')} out"]
    if workload.get("lora"):
        yield ["Adapters", workload["lora"]]
    yield ["Sampling", f"{', '.join(sampling) or 'greedy'}, seed {workload['seed']}"]
