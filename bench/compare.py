"""Whether a new report is worse than an old one, by more than the noise of their measurements explains."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.bench.gates import find_metric
from llmctl.bench.report import FORMAT_VERSION, LATENCIES, STATISTICS, Report, flatten, read_report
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
LARGEST_NUMBER = 1e150
"""Beyond it a report is damaged, and the arithmetic could overflow."""


class Measurement(NamedTuple):
    value: float
    error: float
    """The standard error: of a mean over repeats in `bench`, and over texts in `eval`."""
    extremes: tuple[float, float] | None
    """The least and the greatest of the repeats."""


def compare_files(
    old: Path, new: Path, max_regression: float | None, metrics: Sequence[str] = (), *, force: bool = False
) -> Report:
    if max_regression is not None and not 0 <= max_regression < math.inf:
        raise InputError(f"--max-regression must be a percentage of 0 or more, not {max_regression}")
    return compare(read_report(old), read_report(new), max_regression, metrics, force=force)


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
    chosen = [find_metric(name, {**HIGHER_IS_BETTER, **_task_scores(old)}, "--metric") for name in metrics]
    pairs = _pairs(old, new)
    differences = list(dict.fromkeys(each for _, *runs in pairs for each in _differences(*runs)))
    if differences and not force:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(f"the reports did not measure the same thing; --force compares them anyway:{listed}")
    for difference in differences:
        logger.warning("The reports differ in %s", difference)
    changes = [{**change, "setting": name} for name, a, b in pairs for change in _changes(a, b, chosen)]
    gates = [_gate(change, max_regression) for change in changes] if max_regression is not None else []
    noisy = [each["metric"] for each in changes if each["noise"] > (max_regression or 0)]
    if gates and noisy:
        logger.warning(
            "The noise of %s exceeds the limit itself, so a regression may go unseen; raise %s",
            ", ".join(dict.fromkeys(noisy)),
            "--samples" if old["kind"] == "eval" else "--repeat",
        )
    result = {"format_version": FORMAT_VERSION, "kind": "compare", "max_regression": max_regression}
    return {**result, "differences": differences, "changes": changes, "gates": gates}


def _pairs(old: Report, new: Report) -> list[tuple[str, Report, Report]]:
    if "runs" not in old and "runs" not in new:
        return [("", old, new)]
    olds, news = _by_setting(old, "old"), _by_setting(new, "new")
    if olds.keys() != news.keys():
        odd = ", ".join(sorted(filter(None, olds.keys() ^ news.keys())))
        raise InputError(f"the reports are not of the same sweep: only one has {odd}")
    return [(name, olds[name], news[name]) for name in olds]


def _by_setting(report: Report, which: str) -> dict[str, Report]:
    runs = report.get("runs", [report])
    try:
        found = {label(run.get("setting", {})): run for run in runs}
    except (AttributeError, TypeError):
        found = {}
    if not found or len(found) < len(runs):
        raise InputError(f"the {which} report's `runs` is damaged; run the sweep again")
    return found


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


def _task_scores(report: Report) -> dict[str, Any]:
    """The scores of lm-eval's tasks, and whether more of each is better."""
    prefix = "lm_eval.higher_is_better."
    return {
        key.removeprefix(prefix): value for key, value in flatten(report).items() if key.startswith(prefix)
    }


def _changes(old: Report, new: Report, chosen: Sequence[str]) -> list[dict[str, Any]]:
    olds, news = flatten(old), flatten(new)
    of_tasks = _task_scores(old)
    metrics = chosen or [metric for metric in (*DEFAULT_METRICS, *of_tasks) if olds.get(metric) is not None]
    if not metrics:
        raise InputError("the old report holds no metric to compare; write it again")
    if not chosen and "output_tokens_per_s" in news:  # Every benchmark has it, so its absence is damage.
        _measurement(olds, "output_tokens_per_s", "old")
    changes = []
    for metric in metrics:
        before, after = _measurement(olds, metric, "old"), _measurement(news, metric, "new")
        percent = 100 / max(abs(before.value), 1e-9)
        change = (after.value - before.value) * percent
        regression = -change if of_tasks.get(metric, HIGHER_IS_BETTER.get(metric)) else change
        noise = _noise(before, after, over_texts=f"{metric}_stderr" in news) * percent
        changes.append(
            {
                "metric": metric,
                "old": before.value,
                "new": after.value,
                "change": change,
                "regression": regression,
                "noise": noise,
            }
        )
    return changes


def _noise(old: Measurement, new: Measurement, *, over_texts: bool) -> float:
    """Two standard errors of the difference, unless the regression itself has made them large.

    A broken engine's results scatter widely, and that must not excuse it.
    """
    new_error = min(new.error, 2 * old.error) if over_texts else new.error
    noise = 2 * math.hypot(old.error, new_error)
    if new.extremes:
        (old_low, old_high), (new_low, new_high) = old.extremes or (old.value, old.value), new.extremes
        gap = max(new_low - old_high, old_low - new_high)
        if gap > 0:  # No new repeat comes nearer than this to any old one.
            noise = min(noise, max(0.0, abs(new.value - old.value) - gap))
    return noise


def _measurement(flat: dict[str, Any], metric: str, which: str) -> Measurement:
    def number(key: str, default: float | None = None) -> float:
        value: Any = default if flat.get(key) is None else flat[key]
        if type(value) not in (int, float) or not abs(value) < LARGEST_NUMBER:
            raise InputError(
                f"the {which} report has no usable {key}; write it again, or choose with --metric"
            )
        return value

    value, spread = number(metric), f"spread.{metric}"
    over_repeats = number(f"{spread}.stdev", 0) / math.sqrt(max(1, number("repeat", 1)))
    extremes = (number(f"{spread}.min"), number(f"{spread}.max")) if f"{spread}.min" in flat else None
    return Measurement(value, abs(number(f"{metric}_stderr", over_repeats)), extremes)


def _gate(change: dict[str, Any], limit: float) -> dict[str, Any]:
    where = f" at {change['setting']}" if change["setting"] else ""
    return {
        "gate": f"{change['metric']} within {limit:g}%{where}",
        "value": change["regression"],
        "met": change["regression"] - change["noise"] <= limit + 1e-9,
        "detail": f"{change['old']:.6g} became {change['new']:.6g} ({change['change']:+.1f}%, "
        f"of which noise explains {change['noise']:.1f}%)",
    }
