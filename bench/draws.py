"""A workload's random lengths and arrival times."""

import itertools
from collections.abc import Iterator

import numpy as np

from llmctl.recipes.bench_options import BenchConfig


def arrival_times(config: BenchConfig, count: int) -> list[float] | None:
    if config.request_rate is None:
        return None
    return [0.0, *generators(config)[3].exponential(1 / config.request_rate, count - 1).cumsum().tolist()]


def generators(config: BenchConfig) -> list[np.random.Generator]:
    """One for each purpose, so that changing one setting leaves the other draws as they were."""
    return list(map(np.random.default_rng, np.random.SeedSequence(config.seed).spawn(4)))


def draw_lengths(length: int | str, rng: np.random.Generator) -> Iterator[int]:
    if isinstance(length, int):
        return itertools.repeat(length)
    kind, *numbers = length.split(":")
    first, second = map(int, numbers)
    if kind == "uniform":
        return (int(rng.integers(first, second, endpoint=True)) for _ in itertools.count())
    return (max(1, round(rng.normal(first, second))) for _ in itertools.count())
