"""Whether a new report is worse than an old one, by more than their measured spread explains."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from llmctl.bench.gates import find_metric
from llmctl.bench.report import FORMAT_VERSION, LATENCIES, STATISTICS, Report, flatten
from llmctl.bench.sweep import label
from llmctl.recipes.errors import InputError

logger = logging.getLogger(__name__)

_HIGHER = ("output_tokens_per_s", "goodput_per_s", "rouge1", "rouge2", "rougeL", "top1_agreement")
_LOWER = (*(f"{name}.{at}" for name in LATENCIES for at in ("p50", "p99")), "perplexity", "kl_divergence")
DEFAULT_METRICS = (*_HIGHER, *_LOWER)
HIGHER_IS_BETTER = {
    **dict.fromkeys((*_HIGHER, "total_tokens_per_s", "requests_per_s", "good_request_share"), True),
    **dict.fromkeys(
        ("cache_hit_rate", "accepted_tokens_per_step", "ceiling.share", "baseline.speedup"), True
    ),
    **dict.fromkeys((*_LOWER, "duration_s", "perplexity_ratio"), False),
    **{f"{name}.{at}": False for name in LATENCIES for at in STATISTICS},
}
_SHAPES_THE_REQUESTS = ("dataset", "isl", "osl", "prefix_len", "num_prefixes")
"""These may be written differently, such as a file that has moved, as long as the digest is the same."""


def compare(
    old: Report,
    new: Report,
    max_regression: float | None,
    metrics: Sequence[str] = (),
    *,
    force: bool = False,
) -> Report:
    """`max_regression` is in percent. With `force`, another device or workload is only a warning."""
    if old["kind"] != new["kind"]:
        raise InputError(f"the old report is from {old['kind']}, and the new one from {new['kind']}")
    chosen = [find_metric(name, HIGHER_IS_BETTER, "--metric") for name in metrics]
    pairs = _pairs(old, new)
    differences = list(dict.fromkeys(each for _, *runs in pairs for each in _differences(*runs)))
    if differences and not force:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(f"the reports did not measure the same thing; --force compares them anyway:{listed}")
    for difference in differences:
        logger.warning("The reports differ in %s", difference)
    changes = [{**change, "setting": name} for name, a, b in pairs for change in _changes(a, b, chosen)]
    gates = [_gate(change, max_regression) for change in changes] if max_regression is not None else []
    if max_regression and (noisy := [each["metric"] for each in changes if each["noise"] > max_regression]):
        logger.warning(
            "The spread of %s exceeds the limit itself; raise --repeat", ", ".join(dict.fromkeys(noisy))
        )
    result = {"format_version": FORMAT_VERSION, "kind": "compare", "max_regression": max_regression}
    return {**result, "differences": differences, "changes": changes, "gates": gates}


def _pairs(old: Report, new: Report) -> list[tuple[str, Report, Report]]:
    if "runs" not in old and "runs" not in new:
        return [("", old, new)]
    try:
        olds, news = (
            {label(run.get("setting", {})): run for run in each.get("runs", [each])} for each in (old, new)
        )
    except (AttributeError, TypeError):
        raise InputError("a report's `runs` is damaged; run the sweep again") from None
    if olds.keys() != news.keys():
        odd = ", ".join(sorted(filter(None, olds.keys() ^ news.keys())))
        raise InputError(f"the reports are not of the same sweep: only one has {odd}")
    return [(name, olds[name], news[name]) for name in olds]


def _differences(old: Report, new: Report) -> list[str]:
    olds, news = (
        flatten({key: run.get(key) for key in ("device", "weights", "workload")}) for run in (old, new)
    )
    same_requests = olds.get("workload.digest") == news.get("workload.digest")
    return [
        f"{key}: {olds.get(key)!r} before, {news.get(key)!r} now"
        for key in {**olds, **news}
        if olds.get(key) != news.get(key)
        and not (same_requests and key.removeprefix("workload.") in _SHAPES_THE_REQUESTS)
    ]


def _changes(old: Report, new: Report, chosen: Sequence[str]) -> list[dict[str, Any]]:
    olds, news = flatten(old), flatten(new)
    metrics = chosen or [metric for metric in DEFAULT_METRICS if olds.get(metric) is not None]
    if not metrics:
        raise InputError("the old report holds no metric to compare; write it again")
    changes = []
    for metric in metrics:
        (before, old_error), (after, new_error) = _value(olds, metric, "old"), _value(news, metric, "new")
        percent = 100 / max(abs(before), 1e-9)
        change = (after - before) * percent
        changes.append(
            {
                "metric": metric,
                "old": before,
                "new": after,
                "change": change,
                "regression": -change if HIGHER_IS_BETTER[metric] else change,
                "noise": 2 * math.hypot(old_error, new_error) * percent,
            }
        )
    return changes


def _value(flat: dict[str, Any], metric: str, which: str) -> tuple[float, float]:
    """A metric and the standard error of its mean over repeats. Scores of the same texts have none."""
    numbers = flat.get(metric), flat.get(f"spread.{metric}.stdev", 0), flat.get("repeat", 1)
    if not all(type(number) in (int, float) and math.isfinite(number) for number in numbers):  # type: ignore[arg-type]
        raise InputError(
            f"the {which} report has no usable {metric}; write it again, or choose with --metric"
        )
    return flat[metric], numbers[1] / math.sqrt(max(1, numbers[2]))


def _gate(change: dict[str, Any], limit: float) -> dict[str, Any]:
    where = f" at {change['setting']}" if change["setting"] else ""
    return {
        "gate": f"{change['metric']} within {limit:g}%{where}",
        "value": change["regression"],
        "met": change["regression"] - change["noise"] <= limit + 1e-9,
        "detail": f"{change['old']:.6g} became {change['new']:.6g} ({change['change']:+.1f}%, "
        f"of which the spread explains {change['noise']:.1f}%)",
    }
