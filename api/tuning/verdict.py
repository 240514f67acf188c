"""A finished search as a report, and its winner as a recipe file."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llmctl.api.tuning.explanation import fate, reasons
from llmctl.api.tuning.record import Precision, Trial
from llmctl.api.tuning.search import Search
from llmctl.api.tuning.space import label
from llmctl.bench.cells import cell_text, figure
from llmctl.bench.report import FORMAT_VERSION, Report, flatten
from llmctl.recipes.document import to_yaml
from llmctl.recipes.loader import PATH_KEYS
from llmctl.recipes.schema import Recipe


def report_of(search: Search, winner: Trial | None, budget: float) -> Report:
    space, goal, record = search.space, search.goal, search.record
    passing = record.passing(goal)
    missing = [trial for trial in record.measured if trial not in passing]
    nearest = None if winner else min(missing or passing, key=lambda trial: record.miss(trial, goal))
    shown = winner or nearest
    assert shown
    ties = [
        trial
        for trial in (passing if winner else ())
        if trial is not winner
        and goal.score(record.values(trial)) >= goal.score(record.values(shown)) - record.tie(goal)
    ]
    entries = [_trial(search, trial, at, winner, ties) for at, trial in enumerate(record.trials, start=1)]
    entry = entries[record.trials.index(shown)]
    recipe = space.final_recipe(record.precisions[shown.precision], shown.setting)
    gates = entry["gates"]
    if not winner and all(gate["met"] for gate in gates):
        gates = [
            *gates,
            {"gate": "confirmed", "value": None, "met": False, "detail": "no finalist passed its check"},
        ]
    return {
        "format_version": FORMAT_VERSION,
        "kind": "tune",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": space.base.model,
        "weights": space.base.weights,
        **record.subject,
        "device_bytes": space.card.memory_bytes,
        "simulated_precision": space.is_simulated(
            [record.precisions[each.precision] for each in record.measured]
        ),
        "goal": {"metric": goal.metric, "maximize": goal.maximize, "limits": list(map(vars, goal.gates))},
        "workload": space.requests.for_run(recipe.bench, 0).describe(),
        "budget_s": budget,
        "duration_s": search.lab.clock(),
        "out_of_time": search.out_of_time,
        "resumed_trials": record.resumed,
        "noise": record.noise(goal.metric),
        "tie": record.tie(goal),
        "best": entry if winner else None,
        "nearest": None if winner else entry,
        "recipe": recipe.to_dict() if winner else None,
        "why": reasons(search, shown, ties, won=bool(winner)),
        "gates": gates,
        "precisions": [_precision(search, each, winner) for each in record.precisions.values()],
        "skipped": space.axes.skipped,
        "trials": entries,
    }


def recipe_text(recipe: Recipe, report: Report, path: Path) -> str:
    """Only what differs from the defaults. Files under the working folder are named from the recipe's."""
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    if recipe.quantization:
        values["quantization"] = {"algo": recipe.quantization.algo, **values["quantization"]}
    for dotted in PATH_KEYS:
        *sections, key = map(str, dotted)
        section = values
        for name in sections:
            section = section.get(name) or {}
        if Path(section.get(key) or "").is_relative_to(Path.cwd()):
            relative = os.path.relpath(str(section[key]), path.absolute().parent.resolve())
            section[key] = relative if relative.startswith("../") else f"./{relative}"
    best, metric = flatten(report["best"]), report["goal"]["metric"]
    figures = [f"{metric} {figure(metric, best[metric])}", *(gate["gate"] for gate in report["gates"])]
    return f"# {cell_text('Tuned on ' + report['device'] + ': ' + ', '.join(figures))}\n{to_yaml(values)}"


def _trial(search: Search, trial: Trial, at: int, winner: Trial | None, ties: list[Trial]) -> dict[str, Any]:
    record = search.record
    entry: dict[str, Any] = {
        "number": at,
        "precision": trial.precision,
        "label": label(search.space.changes(trial.setting)),
        "setting": {**record.precisions[trial.precision].setting, **trial.setting},
    }
    if trial.error:
        return {**entry, "status": "failed", "error": trial.error, "gates": []}
    gates = [
        {key: value for key, value in each.items() if key != "miss"}
        for each in record.verdicts(trial, search.goal)
    ]
    status = "best" if trial is winner else "tie" if trial in ties else "meets"
    entry["status"] = status if all(gate["met"] for gate in gates) else "misses"
    for name, value in record.values(trial).items():
        group, _, part = name.rpartition(".")
        (entry.setdefault(group, {}) if group else entry)[part] = value
    metric = search.goal.metric
    return {
        **entry,
        "confirmed": trial.confirmed,
        "runs": [run.get(metric) for run in trial.runs],
        "gates": gates,
    }


def _precision(search: Search, precision: Precision, winner: Trial | None) -> dict[str, Any]:
    return {
        "name": precision.name,
        "setting": precision.setting,
        "fate": fate(search, precision, winner),
        "accuracy": precision.accuracy or None,
        "held_out_accuracy": precision.held_out or None,
        "layer_costs": precision.layer_costs or None,
        "kept_layers": precision.kept_layers,
        "planned": None if precision.dropped else _planned(search, precision),
    }


def _planned(search: Search, precision: Precision) -> dict[str, Any] | None:
    if (plan := search.space.sizing(precision).memory_plan()) is None:
        return None
    return {
        "weights_bytes": plan.weight_bytes,
        "activations_bytes": plan.activation_bytes,
        "cache_bytes": plan.cache_bytes,
    }
