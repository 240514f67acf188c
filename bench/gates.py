"""Limits on a report's metrics, as `--require` gives them."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llmctl.bench.report import LATENCIES, STATISTICS, Report, flatten
from llmctl.recipes.errors import GateError, InputError, LlmctlError

Metrics = Mapping[str, str | None]
"""Each metric's name, and the flag without which it is not measured."""

_SHARES = ("step_ms", "products", "attention", "other", "idle", "idle_between_steps")

BENCH_METRICS: Metrics = {
    **dict.fromkeys(("output_tokens_per_s", "total_tokens_per_s", "requests_per_s", "duration_s")),
    **dict.fromkeys(("num_requests", "input_tokens", "output_tokens", "steps", "peak_batch")),
    **dict.fromkeys(f"{latency}.{statistic}" for latency in LATENCIES for statistic in STATISTICS),
    **dict.fromkeys(
        ("cache_hit_rate", "accepted_tokens_per_step", "ceiling.share", "ceiling.output_tokens_per_s")
    ),
    **dict.fromkeys(("goodput_per_s", "good_request_share"), "--goodput"),
    **dict.fromkeys(("baseline.speedup", "baseline.output_tokens_per_s"), "--baseline"),
    **{f"profile.{kind}{name}": "--profile" for kind in ("", "prefill.", "decode.") for name in _SHARES},
}

SCORES = {
    "perplexity": ("perplexity",),
    "rouge": ("rouge1", "rouge2", "rougeL"),
    "agreement": (
        "perplexity",
        "reference_perplexity",
        "perplexity_ratio",
        "top1_agreement",
        "kl_divergence",
    ),
}
"""What each of `eval`'s tasks measures. Each score has a standard error, under its name plus `_stderr`."""

_OPERATORS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}


def scores_of(report: Report) -> list[str]:
    """The names of an evaluation's scores."""
    return list(report["lm_eval"]["higher_is_better"] if "lm_eval" in report else SCORES[report["task"]])


def leading_score(report: Report) -> tuple[str, bool]:
    """The score by which evaluations are ranked, and whether more of it is better."""
    if "lm_eval" in report:
        return next(iter(report["lm_eval"]["higher_is_better"].items()))
    return {"rouge": ("rougeL", True), "agreement": ("kl_divergence", False)}.get(
        report["task"], ("perplexity", False)
    )


def eval_metrics(task: str) -> Metrics:
    needs = {name: f"--task {each}" for each in (*reversed(SCORES), task) for name in SCORES[each]}
    scores = {name + suffix: flag for name, flag in needs.items() for suffix in ("", "_stderr")}
    return {**scores, "samples": None, "tokens": None}


@dataclass(frozen=True)
class Gate:
    metric: str
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str, metrics: Metrics, flags: Collection[str] = ()) -> "Gate":
        """`flags` are those of the metrics' flags that were given."""
        match = re.fullmatch(r"\s*([\w.-]+)\s*(>=|<=|==|>|<)(.*)", text)
        try:
            limit = float(match[3]) if match else math.nan
        except ValueError:
            limit = math.nan
        if not match or not math.isfinite(limit):
            raise InputError(
                f"--require {text!r}: expected a metric, one of {' '.join(_OPERATORS)} and a number, "
                "in quotes for the shell, such as 'output_tokens_per_s>=1000'"
            )
        metric = find_metric(match[1], metrics, f"--require {text!r}")
        if metrics[metric] and metrics[metric] not in flags:
            raise InputError(f"--require {text!r}: {metric} is only measured with {metrics[metric]}")
        return cls(metric, match[2], limit)

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.limit:.12g}"

    def check(self, report: Report) -> dict[str, Any]:
        """A metric that the run could not measure, such as TPOT with one output token, fails. So does NaN."""
        value = flatten(report).get(self.metric)
        found = "was not measured" if value is None else f"is {value:.6g}"
        if value is not None and not math.isfinite(value):
            value = None
        met = value is not None and _OPERATORS[self.relation](value, self.limit)
        return {"gate": str(self), "value": value, "met": bool(met), "detail": f"{self.metric} {found}"}


def find_metric(name: str, metrics: Iterable[str], where: str) -> str:
    known = {metric.lower(): metric for metric in metrics}
    if name.lower() in known:
        return known[name.lower()]
    close = difflib.get_close_matches(name.lower(), known, n=3, cutoff=0.5)
    remedy = f"did you mean {' or '.join(known[each] for each in close)}?" if close else ""
    raise InputError(
        f"{where}: there is no metric {name!r}; {remedy or 'there are ' + ', '.join(known.values())}"
    )


def failures_of(report: Report) -> list[tuple[str, str]]:
    """The parts that failed after a timed run, such as the baseline, each with its reason."""
    return [failure for run in report.get("runs", [report]) for failure in run.get("failed", {}).items()]


def enforce(report: Report) -> None:
    """Raise if a part of the measurement failed, or one of the report's gates was not met."""
    for name, reason in failures_of(report):
        raise LlmctlError(f"the timed run finished, but the {name} failed: {reason}")
    if failed := [gate for gate in report.get("gates", ()) if not gate["met"]]:
        raise GateError("\n".join(f"{gate['gate']} was not met: {gate['detail']}" for gate in failed))
