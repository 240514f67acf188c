"""What a search's page draws."""

from collections.abc import Callable
from dataclasses import replace

from llmctl.bench.cells import cell_text, figure
from llmctl.bench.charts import Bar, Chart, Point
from llmctl.bench.report import LATENCIES, Report, flatten
from llmctl.bench.tune_tables import accuracy_metric, trial_name
from llmctl.runtime.scheduler.memory_plan import size_text

SPEED = "output_tokens_per_s"
_RANKS = {"best": 2, "tie": 1, "meets": 1, "misses": 0}


def charts_of(report: Report) -> list[Chart]:
    """A precision has the same colour in each."""
    goal = report["goal"]
    named = (goal["metric"], *(limit["metric"] for limit in goal["limits"]), "tpot_ms.p99", "ttft_ms.p99")
    trials = [flatten(trial) for trial in report["trials"] if trial["status"] != "failed"]
    known = [name for name in dict.fromkeys(named) if any(trial.get(name) is not None for trial in trials)]
    latencies, accuracy = [name for name in known if name.startswith(LATENCIES)], accuracy_metric(report)
    charts = (
        [_scatter(report, "Speed against accuracy", accuracy, trials, _fastest(report))] if accuracy else []
    )
    charts += (_scatter(report, "Throughput against latency", name, trials, list) for name in latencies)
    costly = next((each for each in report["precisions"] if each["layer_costs"]), None)
    return charts[:2] + ([_layers(report, costly)] if costly else [])


def memory_of(report: Report) -> list[Bar]:
    """Of each precision's leading trial, or by `plan` if it had none."""
    bars = []
    for precision in report["precisions"]:
        trials = [
            each for each in report["trials"] if each["precision"] == precision["name"] and "memory" in each
        ]
        leading = max(trials, key=lambda trial: (_RANKS[trial["status"]], trial[SPEED]), default=None)
        if sizes := leading["memory"] if leading else precision["planned"]:
            parts = {
                f"{name.removesuffix('_bytes').replace('cache', 'KV cache')} {size_text(size)}": size
                for name, size in sizes.items()
            }
            bars.append(Bar(cell_text(precision["name"]) + " (planned)" * (not leading), parts))
    return bars


def _fastest(report: Report) -> Callable[[list[Report]], list[Report]]:
    """Chooses a precision's best trial, of those within the limits on speed if there are any."""

    def rank(trial: Report) -> tuple[int, int, float]:
        gates = report["trials"][trial["number"] - 1]["gates"]
        return _RANKS[trial["status"]], sum(gate["met"] for gate in gates), trial[SPEED]

    return lambda trials: sorted(trials, key=rank)[-1:]


def _scatter(
    report: Report,
    title: str,
    metric: str,
    trials: list[Report],
    choose: Callable[[list[Report]], list[Report]],
) -> Chart:
    lines = {
        cell_text(name): [
            Point(
                trial[SPEED],
                trial[metric],
                cell_text(f"{trial['number']}. {trial_name(trial)}: {figure(metric, trial[metric])}"),
                best=trial["status"] == "best",
                hollow=trial["status"] == "misses",
            )
            for trial in choose(
                [each for each in trials if each["precision"] == name and each.get(metric) is not None]
            )
        ]
        for name in dict.fromkeys(trial["precision"] for trial in trials)
    }
    limits = {each["metric"]: each["limit"] for each in report["goal"]["limits"]}
    chart = Chart.of(
        title,
        "output tokens/s",
        metric,
        lines,
        limits=(limits.get(SPEED), limits.get(metric)),
        from_zero=False,
    )
    return replace(chart, joined=False, note="hollow: misses a limit")


def _layers(report: Report, precision: Report) -> Chart:
    costs = precision["layer_costs"]
    kept = [each["kept_layers"] for each in report["precisions"] if each["layer_costs"] == costs][-1]
    points = [
        Point(
            layer, cost, f"layer {layer}: {cost:.3g}", str(layer) * (layer in kept), hollow=layer not in kept
        )
        for layer, cost in enumerate(costs)
    ]
    chart = Chart.of(
        cell_text(f"What each layer costs in {precision['name']}"), "layer", "KL divergence", {"": points}
    )
    return replace(chart, joined=False, note="filled: kept in 16 bits" if kept else "")
