"""The settings that `--sweep` spans, and the best of their results."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmctl.bench.gates import Gate, leading_score
from llmctl.bench.report import Report, flatten
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe

Setting = dict[str, str]
"""Dotted recipe keys, or `recipe`, and their values as typed."""

MOST_SETTINGS = 256


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    setting: Setting
    trace: Path | None = None


def parse_sweeps(sweeps: Sequence[str]) -> list[Setting]:
    """Every combination of `KEY=A,B,...`. Workload keys vary fastest, so that an engine is loaded once."""
    axes = parse_axes(sweeps)
    keys = sorted(axes, key=lambda key: key.startswith("bench."))
    combinations = list(itertools.islice(itertools.product(*map(axes.__getitem__, keys)), MOST_SETTINGS + 1))
    if len(combinations) > MOST_SETTINGS:
        raise InputError(f"--sweep spans more than {MOST_SETTINGS} settings; list fewer values")
    return [dict(zip(keys, values, strict=True)) for values in combinations]


def parse_axes(sweeps: Sequence[str]) -> dict[str, list[str]]:
    """Each dotted key, and its values as typed. A key that no recipe has at its top is a workload's."""
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, listed = sweep.partition("=")
        key = key.strip().replace("-", "_")
        if key and key.split(".")[0] not in ("recipe", *Recipe.model_fields):
            key = f"bench.{key}"
        values = [value.strip() for value in re.split(r",(?![^\[{]*[\]}])", listed)]
        if not key or not all(values):
            raise InputError(f"--sweep {sweep!r}: expected a key and its values, such as concurrency=1,8,64")
        if key in axes:
            raise InputError(f"--sweep names {key} twice; list all its values in one")
        axes[key] = list(dict.fromkeys(values))
    return axes


def label(setting: Setting) -> str:
    return " ".join(f"{key.removeprefix('bench.')}={value}" for key, value in setting.items())


def conclude(runs: list[Report], gates: Sequence[Gate], *, each_backend: bool = False) -> Report:
    """Check the gates. Of several runs, the result is the best one's report, with all of them under `runs`.

    The best is the fastest that meets every gate, and whose p99 latencies are within the goodput limits.
    Of evaluations it is the most accurate that meets every gate.
    Gates fail if no setting meets them all or, with `each_backend`, if no setting of some back end does.
    """
    for run in runs:
        run["gates"] = [gate.check(run) for gate in gates]
    if len(runs) == 1:
        return runs[0]
    for run in runs:
        limits = run["workload"].get("goodput", {}).items()
        in_time = all((run[name]["p99"] or 0) <= limit for name, limit in limits if limit)
        run["within_limits"] = in_time and _passes(run)
    best = max(runs, key=_rank)
    for run in runs:
        run["best"] = run is best and run["within_limits"]
    groups: dict[str, list[Report]] = {}
    for run in runs:
        groups.setdefault(run["backend"] if each_backend else "", []).append(run)
    outcomes = [
        {**gate, "gate": f"{gate['gate']} at {label(chosen['setting'])}"}
        for chosen in (max(group, key=_rank) for group in groups.values())
        for gate in chosen["gates"]
    ]
    return {**best, "gates": outcomes, "runs": runs}


def _passes(run: Report) -> bool:
    return all(gate["met"] for gate in run["gates"])


def _rank(run: Report) -> tuple[bool, bool, float]:
    metric, higher = leading_score(run) if run["kind"] == "eval" else ("output_tokens_per_s", True)
    value = flatten(run)[metric]
    return run["within_limits"], _passes(run), -math.inf if value is None else value if higher else -value
