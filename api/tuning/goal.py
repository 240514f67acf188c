"""What a search is after: one metric to push, and limits on any."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmctl.bench.gates import BENCH_METRICS, SCORES, Gate, find_metric
from llmctl.recipes.errors import InputError

ACCURACY = tuple(name for name in SCORES["agreement"] if name != "reference_perplexity")
METRICS = {
    **{name: flag for name, flag in BENCH_METRICS.items() if flag in (None, "--goodput")},
    **dict.fromkeys(ACCURACY),
}
TINY = 1e-12
"""Stands for zero where a logarithm is taken."""

Values = Mapping[str, Any]
"""Metrics, by their dotted names."""


@dataclass(frozen=True)
class Goal:
    metric: str
    maximize: bool
    gates: Sequence[Gate]

    @classmethod
    def parse(
        cls, require: Sequence[str], maximize: str | None, minimize: str | None, goodput: bool
    ) -> "Goal":
        if maximize is not None and minimize is not None:
            raise InputError("give --maximize or --minimize, and hold the other metric with --require")
        flag, name = ("--minimize", minimize) if minimize is not None else ("--maximize", maximize)
        metric = find_metric("output_tokens_per_s" if name is None else name, METRICS, flag)
        if METRICS[metric] and not goodput:
            raise InputError(f"{flag}: {metric} is only measured with --goodput")
        gates = [Gate.parse(text, METRICS, ["--goodput"] * goodput) for text in require]
        return cls(metric, minimize is None, gates)

    @property
    def speed_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.metric not in ACCURACY]

    @property
    def accuracy_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.metric in ACCURACY]

    @property
    def accuracy_metrics(self) -> list[str]:
        """Those that it can't do without."""
        named = (*(gate.metric for gate in self.gates), self.metric)
        return [name for name in dict.fromkeys(named) if name in ACCURACY]

    @property
    def sign(self) -> int:
        return 1 if self.maximize else -1

    def score(self, values: Values) -> float:
        """Higher is better, and a difference of 0.01 is about one percent."""
        value = values.get(self.metric)
        return -math.inf if value is None else self.sign * math.log(max(value, TINY))


def meets(gates: Sequence[Gate], values: Values) -> bool:
    return all(gate.check(dict(values))["met"] for gate in gates)


def miss(gate: Gate, values: Values) -> float:
    """By what factor the limit is missed, as a logarithm. 0 if it is met."""
    outcome = gate.check(dict(values))
    if outcome["met"] or outcome["value"] is None:
        return 0.0 if outcome["met"] else math.inf
    return max(abs(math.log(max(outcome["value"], TINY) / max(gate.limit, TINY))), TINY)


def direction(gate: Gate) -> int:
    """1 if higher values meet it, -1 if lower ones do, and 0 for `==`."""
    return {">": 1, "<": -1, "=": 0}[gate.relation[0]]
