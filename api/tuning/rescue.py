"""Saving a precision that misses an accuracy limit, by keeping its costliest layers in 16 bits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from llmctl.api.tuning.goal import Goal, Values, direction, meets
from llmctl.api.tuning.record import Precision

EXCLUDED = "quantization.exclude_modules"


def layers_to_keep(
    precision: Precision, goal: Goal, accuracy_with: Callable[[Sequence[int]], Values]
) -> list[int] | None:
    """The fewest of the costliest layers that meet the limits, if half of all layers do.

    `accuracy_with` measures the precision with these layers unquantized, which needs no new calibration.
    """
    costs, least = precision.layer_costs, len(precision.kept_layers) + 1
    ranked = sorted(range(len(costs)), key=lambda layer: -costs[layer])[: len(costs) // 2]
    if len(ranked) < least or not meets(goal.accuracy_gates, accuracy_with(ranked)):
        return None

    def is_enough(count: int) -> bool:
        """With a standard error to spare, since other texts are still to come."""
        values = dict(accuracy_with(ranked[:count]))
        return all(
            meets([gate], {gate.metric: values[gate.metric] - direction(gate) * _error(values, gate.metric)})
            for gate in goal.accuracy_gates
        )

    return sorted(ranked[: least + bisect_left(range(least, len(ranked)), True, key=is_enough)])


def keeping(precision: Precision, layers: list[int], excluded: Sequence[str]) -> Precision:
    """`excluded` holds the recipe's own patterns."""
    patterns = list(dict.fromkeys([*excluded, *(f"model.layers.{layer}" for layer in layers)]))
    listed = f"layer {layers[0]}" if len(layers) == 1 else f"{len(layers)} layers"
    return Precision(
        f"{precision.name.partition(', but ')[0]}, but {listed}",
        {**precision.setting, EXCLUDED: patterns},
        layer_costs=precision.layer_costs,
        kept_layers=layers,
    )


def _error(values: Values, metric: str) -> float:
    """Plain perplexity's says how texts differ, and nothing of the precision."""
    return 0.0 if metric == "perplexity" else values.get(f"{metric}_stderr") or 0.0
