"""A report as tables of plain text, which the terminal, Markdown and HTML each lay out."""

from collections.abc import Iterator
from typing import Any

from llmctl.bench.cells import SIMULATED, Table, cell_text, number, precision_text, workload_rows
from llmctl.bench.gates import scores_of
from llmctl.bench.plan_tables import plan_tables
from llmctl.bench.report import LATENCIES, Report, flatten
from llmctl.bench.sweep import label
from llmctl.bench.tune_tables import tune_tables

MOST_SWEPT_SCORES = 4
LATENCY_NAMES = dict(
    zip(
        LATENCIES,
        ("Time to first token", "Time per output token", "Inter-token latency", "End to end"),
        strict=True,
    )
)


def tables_of(report: Report) -> list[Table]:
    kinds = {"bench": _bench, "eval": _eval, "compare": _comparison, "plan": plan_tables, "tune": tune_tables}
    parts = kinds[report["kind"]](report)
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


def _subject(report: Report) -> list[list[str]]:
    if "url" in report:
        return [["Model", report["model"]], ["Server", report["url"]]]
    ranks = report.get("tensor_parallel_size", 1)
    return [
        ["Model", report["model"] + (" (RANDOM weights)" if report["weights"] == "random" else "")],
        ["Precision", precision_text(report)],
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
    simulated = any(run.get("simulated_precision") for run in report.get("runs", [report]))
    yield Table(
        title,
        [*_subject(report), *[["Note", SIMULATED]] * simulated, *skipped, *workload_rows(report["workload"])],
    )
    yield Table("Throughput", list(_throughput(report)))
    columns = ("mean", "p50", "p90", "p99")
    rows = [[name, *(number(report[key][at]) for at in columns)] for key, name in LATENCY_NAMES.items()]
    yield Table("Latency", rows, ("ms", *columns))
    if "profile" in report:
        yield from _profile(report["profile"])


def _with_spread(report: Report, metric: str) -> str:
    spread = report.get("spread", {}).get(metric)
    return number(report[metric]) + (f" ± {number(spread['stdev'])}" if spread else "")


def _throughput(report: Report) -> Iterator[list[str]]:
    repeats = f" (mean of {report['repeat']} runs)" * (report["repeat"] > 1)
    yield ["Output tokens/s", _with_spread(report, "output_tokens_per_s") + repeats]
    yield ["Total tokens/s", _with_spread(report, "total_tokens_per_s")]
    yield ["Requests/s", _with_spread(report, "requests_per_s")]
    if "goodput_per_s" in report:
        yield [
            "Goodput/s",
            f"{_with_spread(report, 'goodput_per_s')} ({report['good_request_share']:.1%} in time)",
        ]
    if ceiling := report.get("ceiling"):
        yield ["Duration", f"{number(report['duration_s'])} s, {report['steps']:,.0f} steps"]
        yield ["Peak batch", f"{report['peak_batch']:,.0f}"]
        yield [
            "Share of ceiling",
            f"{ceiling['share']:.1%} of {number(ceiling['output_tokens_per_s'])} tokens/s",
        ]
    else:
        yield ["Duration", f"{number(report['duration_s'])} s"]
    if report["cache_hit_rate"] is not None:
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
            f"{run['ceiling']['share']:.0%}" if "ceiling" in run else "-",
            *([f"{run['baseline']['speedup']:.2f}x"] if peer else []),
            _verdict(run),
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
    title, scores = "Evaluation", flatten(report)
    if "runs" in report:
        yield _eval_sweep(report)
        title = "Most accurate: " if report["best"] else "None is within the limits. Most accurate: "
        title += label(report["setting"])
    kind = "questions" if "lm_eval" in report else "texts"
    data = f"{report['samples']:,} {kind} of {report['workload']['dataset']}, {report['tokens']:,} tokens"
    reference = [["Reference", report["reference"]]] if "reference" in report else []
    yield Table(title, [*_subject(report), *reference, ["Data", data]])
    rows = [[name, _score(scores[name]), _score(scores[f"{name}_stderr"], 2)] for name in scores_of(report)]
    yield Table("Scores", rows, ("Metric", "Value", "Standard error"))


def _eval_sweep(report: Report) -> Table:
    names = [name for name in scores_of(report) if name != "reference_perplexity"][:MOST_SWEPT_SCORES]
    rows = [
        [label(run["setting"]), *(_score(flatten(run)[name]) for name in names), _verdict(run)]
        for run in report["runs"]
    ]
    return Table("Sweep", rows, ("Setting", *map(cell_text, names), "Limits"))


def _score(value: float | None, digits: int = 5) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _verdict(run: Report) -> str:
    return "best" if run["best"] else "" if run["within_limits"] else "misses"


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
