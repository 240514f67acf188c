"""A report as tables of plain text, which the terminal, Markdown and HTML each lay out."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llmctl.bench.gates import SCORES
from llmctl.bench.report import LATENCIES, Report
from llmctl.bench.sweep import label

LATENCY_NAMES = dict(
    zip(
        LATENCIES,
        ("Time to first token", "Time per output token", "Inter-token latency", "End to end"),
        strict=True,
    )
)


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]
    header: tuple[str, ...] = ()
    """With a header, every column but the first holds numbers. Without, rows are a name and a value."""


def tables_of(report: Report) -> list[Table]:
    parts = {"bench": _bench, "eval": _eval, "compare": _comparison}[report["kind"]](report)
    verdicts = [
        [gate["gate"], f"{'met' if gate['met'] else 'NOT MET'}: {gate['detail']}"]
        for gate in report.get("gates", ())
        if report["kind"] != "compare"
    ]
    return [
        Table(cell_text(table.title), [[cell_text(cell) for cell in row] for row in table.rows], table.header)
        for table in (*parts, Table("Gates", verdicts))
        if table.rows
    ]


def cell_text(text: str) -> str:
    """Every invisible character spelled out, line ends too, so that a name can't break out of its cell."""
    hidden = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if 0 < abs(value) < 1 else f"{value:.2f}"


def _subject(report: Report) -> list[list[str]]:
    weights = (
        report["dtype"]
        if report["quantization"] == "none"
        else report["quantization"].upper().replace("_", " ")
    )
    cache = "FP8" if report["cache_dtype"].startswith("float8") else report["cache_dtype"]
    ranks = report.get("tensor_parallel_size", 1)
    return [
        ["Model", report["model"] + (" (RANDOM weights)" if report["weights"] == "random" else "")],
        ["Precision", f"{weights} weights, {cache} KV cache"],
        [
            "Back end",
            f"{report['backend']} on {report['device']}" + (f", in {ranks} ranks" if ranks > 1 else ""),
        ],
    ]


def _bench(report: Report) -> Iterator[Table]:
    title = "Benchmark"
    if "runs" in report:
        yield _sweep(report["runs"])
        title = "Best: " if report["best"] else "None is within the limits. Fastest: "
        title += label(report["setting"])
    missing = {**report.get("skipped", {}), **report.get("failed", {})}
    skipped = [["Not measured", f"{name}: {reason}"] for name, reason in missing.items()]
    yield Table(title, [*_subject(report), *skipped, *_workload(report)])
    yield Table("Throughput", list(_throughput(report)))
    columns = ("mean", "p50", "p90", "p99")
    rows = [[name, *(number(report[key][at]) for at in columns)] for key, name in LATENCY_NAMES.items()]
    yield Table("Latency", rows, ("ms", *columns))
    if "profile" in report:
        yield from _profile(report["profile"])


def _workload(report: Report) -> Iterator[list[str]]:
    workload = report["workload"]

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


def _with_spread(report: Report, metric: str) -> str:
    spread = report.get("spread", {}).get(metric)
    return number(report[metric]) + (f" ± {number(spread['stdev'])}" if spread else "")


def _throughput(report: Report) -> Iterator[list[str]]:
    ceiling, repeats = report["ceiling"], f" (mean of {report['repeat']} runs)" * (report["repeat"] > 1)
    yield ["Output tokens/s", _with_spread(report, "output_tokens_per_s") + repeats]
    yield ["Total tokens/s", _with_spread(report, "total_tokens_per_s")]
    yield ["Requests/s", _with_spread(report, "requests_per_s")]
    if "goodput_per_s" in report:
        yield [
            "Goodput/s",
            f"{_with_spread(report, 'goodput_per_s')} ({report['good_request_share']:.1%} in time)",
        ]
    yield ["Duration", f"{number(report['duration_s'])} s, {report['steps']:,.0f} steps"]
    yield ["Peak batch", f"{report['peak_batch']:,.0f}"]
    yield ["Share of ceiling", f"{ceiling['share']:.1%} of {number(ceiling['output_tokens_per_s'])} tokens/s"]
    yield ["Prefix cache hit rate", f"{report['cache_hit_rate']:.1%}"]
    if (report["accepted_tokens_per_step"] or 1) != 1:
        yield ["Accepted tokens a step", number(report["accepted_tokens_per_step"])]
    if peer := report.get("baseline"):
        how = f"{peer['dtype']}, batch {peer['batch_size']:,}, first {peer['num_requests']:,} requests"
        yield [peer["name"], f"{number(peer['output_tokens_per_s'])} output tokens/s ({how})"]
        yield ["Speed-up", f"{peer['speedup']:.2f}x"]


def _sweep(runs: list[Report]) -> Table:
    peer = all("baseline" in run for run in runs)
    rows = [
        [
            label(run["setting"]),
            _with_spread(run, "output_tokens_per_s"),
            *(number(run[name]["p99"]) for name in ("ttft_ms", "tpot_ms")),
            f"{run['ceiling']['share']:.0%}",
            *([f"{run['baseline']['speedup']:.2f}x"] if peer else []),
            "best" if run["best"] else "" if run["within_limits"] else "misses",
        ]
        for run in runs
    ]
    header = ("Setting", "Tokens/s", "TTFT p99", "TPOT p99", "Ceiling", *["Speed-up"] * peer, "Limits")
    return Table("Sweep (latencies in ms)", rows, header)


def _profile(profile: dict[str, Any]) -> Iterator[Table]:
    shares = ("products", "attention", "other", "idle", "idle_between_steps")
    kinds: dict[str, Any] = {kind: profile[kind] for kind in ("prefill", "decode") if kind in profile}
    kinds["all"] = profile
    rows = [
        ["Steps (recorded)", *(f"{each['steps']:,} ({each['recorded_steps']})" for each in kinds.values())],
        ["ms a step", *(number(each["step_ms"]) for each in kinds.values())],
    ]
    for key, name in zip(
        shares, ("GEMMs", "Attention", "Other kernels", "Idle", "Idle between steps"), strict=True
    ):
        rows.append([name, *(f"{each[key]:.1%}" for each in kinds.values())])
    yield Table("Where a step's time goes", rows, ("", *kinds))
    rows = [
        [
            kernel["name"][:56],
            f"{kernel['share']:.1%}",
            number(kernel["ms_per_step"]),
            f"{kernel['calls_per_step']:.1f}",
        ]
        for kernel in profile["top_kernels"]
    ]
    yield Table("Top kernels, a step", rows, ("Kernel", "Share", "ms", "Calls"))
    yield Table("Trace", [["File", profile["trace"]]])


def _eval(report: Report) -> Iterator[Table]:
    data = f"{report['samples']:,} texts of {report['workload']['dataset']}, {report['tokens']:,} tokens"
    reference = [["Reference", report["reference"]]] if "reference" in report else []
    yield Table("Evaluation", [*_subject(report), *reference, ["Data", data]])
    rows = [
        [name, f"{report[name]:.5g}", "-" if (error := report[f"{name}_stderr"]) is None else f"{error:.2g}"]
        for name in SCORES[report["task"]]
    ]
    yield Table("Scores", rows, ("Metric", "Value", "Standard error"))


def _comparison(report: Report) -> Iterator[Table]:
    yield Table("Differences", [difference.split(": ", 1) for difference in report["differences"]])
    verdicts = ["ok" if gate["met"] else "WORSE" for gate in report["gates"]]
    rows = [
        [
            f"{change['metric']} {change['setting']}".strip(),
            number(change["old"]),
            number(change["new"]),
            f"{change['change']:+.1f}%",
            f"±{change['noise']:.1f}%",
            *verdicts[index : index + 1],
        ]
        for index, change in enumerate(report["changes"])
    ]
    yield Table(
        "Comparison", rows, ("Metric", "Old", "New", "Change", "Noise", *["Verdict"] * bool(verdicts))
    )
