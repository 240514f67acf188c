"""A search's report as tables."""

from collections.abc import Iterator

from llmctl.bench.cells import SIMULATED, Table, figure, number, workload_rows
from llmctl.bench.report import Report, flatten

SHOWN = ("output_tokens_per_s", "ttft_ms.p99", "tpot_ms.p99")


def tune_tables(report: Report) -> Iterator[Table]:
    yield Table("Trials", list(_trials(report)), ("Trial", *_columns(report), "Result"))
    failed = [trial for trial in report["trials"] if trial["status"] == "failed"]
    yield Table("Failed trials", [[f"{trial['number']}", trial["error"]] for trial in failed])
    yield Table("Precisions", [[each["name"], each["fate"]] for each in report["precisions"]])
    yield Table("Search", list(_search(report)))
    yield Table("Winner" if report["best"] else "Nearest", list(_result(report)))


def trial_name(trial: Report) -> str:
    return "; ".join(filter(None, (trial["precision"], trial["label"])))


def accuracy_metric(report: Report) -> str | None:
    """The one that the goal names, or else the most telling that was measured."""
    goal, measured = (
        report["goal"],
        {name for each in report["precisions"] for name in each["accuracy"] or ()},
    )
    named = (goal["metric"], *(limit["metric"] for limit in goal["limits"]), "perplexity_ratio", "perplexity")
    return next((name for name in named if name in measured), None)


def _columns(report: Report) -> list[str]:
    """The metrics that the goal names, with throughput, a latency and accuracy."""
    goal = report["goal"]
    named = [goal["metric"], *(limit["metric"] for limit in goal["limits"])]
    return list(dict.fromkeys(filter(None, (*named, *SHOWN, accuracy_metric(report)))))[
        : max(4, len(set(named)))
    ]


def _trials(report: Report) -> Iterator[list[str]]:
    for trial in report["trials"]:
        values = flatten(trial)
        cells = (figure(name, values.get(name)) for name in _columns(report))
        yield [f"{trial['number']}. {trial_name(trial)}", *cells, trial["status"]]


def _search(report: Report) -> Iterator[list[str]]:
    yield ["Model", report["model"] + " (RANDOM weights)" * (report["weights"] == "random")]
    yield ["Device", report["device"]]
    yield from workload_rows(report["workload"])
    resumed = f", after {report['resumed_trials']} trials of an earlier run" * bool(report["resumed_trials"])
    yield ["Time", f"{report['duration_s']:,.0f} s of a budget of {report['budget_s']:,.0f}{resumed}"]
    if "output" in report:
        yield ["Recipe", report["output"]]
    for key, reason in report["skipped"].items():
        yield ["Left out", f"{key.rpartition('.')[2]}: {reason}"]


def _result(report: Report) -> Iterator[list[str]]:
    trial, metric = report["best"] or report["nearest"], report["goal"]["metric"]
    yield [f"Trial {trial['number']}", trial_name(trial)]
    runs = [number(value) for value in trial["runs"] if value is not None]
    seen = f" (search {runs[0]}; afterwards {', '.join(runs[1:])})" if runs[1:] else ""
    yield [metric, figure(metric, flatten(trial).get(metric)) + seen]
    yield from map(list, report["why"].items())
    if report["simulated_precision"]:
        yield ["Note", SIMULATED]
