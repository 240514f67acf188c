"""How far from its ideal a setting will be, going by the settings that were measured.

A Gaussian process over the logarithm of measured / ideal. Its constants say how much each setting is
expected to matter, before any trial. They decide the order of the trials and when to stop, never a result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llmctl.api.tuning import axes as keys

ANY_SETTING, STEP_TIME, SMOOTH, LOCAL = 0.4, 0.2, 0.1, 0.03
"""Standard deviations: of what all share, of the slope against the ideal step's time, which a fixed overhead
causes, of what changes over a few doublings of the limits, and of what changes between neighbours."""
CHOICES = {
    keys.ALGO: 0.15,
    keys.BACKEND: 0.2,
    keys.SPECULATION: 0.25,
    **dict.fromkeys((keys.KV_CACHE, keys.KV_DTYPE, keys.CAPACITY, keys.CHUNKING), 0.03),
    "precision": 0.01,
}
OTHER_CHOICE = 0.1
AMOUNTS = (keys.CONCURRENCY, keys.RATE, keys.BATCH, keys.TOKENS)


class Predictor:
    """Settings are named by their index."""

    def __init__(self, settings: Sequence[Mapping[str, Any]], step_times: np.ndarray) -> None:
        columns = {key: [each.get(key) for each in settings] for key in settings[0]}
        amounts = [
            key for key in AMOUNTS if all(type(value) in (int, float) for value in columns.get(key, [None]))
        ]
        self._amounts = np.log2(np.array([columns.pop(key) for key in amounts], float)).reshape(
            -1, len(settings)
        )
        self._choices = {
            key: np.unique(list(map(repr, each)), return_inverse=True)[1] for key, each in columns.items()
        }
        self._steps = np.log(step_times)

    def predict(
        self, known: Sequence[int], residuals: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation for every setting. `residuals` has a column for each metric."""
        every, seen = np.arange(len(self._steps)), np.array(known, int)
        centre = self._steps[seen].mean() if known else self._steps
        own = self._covariance(every, every, self._steps - centre)
        if not known:
            return np.zeros((len(every), residuals.shape[1])), np.sqrt(own)[:, None].repeat(
                residuals.shape[1], 1
            )
        across = self._covariance(every[:, None], seen[None, :], self._steps - centre)
        inverse = np.linalg.inv(across[seen] + noise**2 * np.eye(len(seen)))
        level = residuals.mean(axis=0)
        weights = inverse @ (residuals - level)
        # Trials that surprise it make it less sure of all the others.
        surprise = np.maximum(1, ((residuals - level) * weights).sum(axis=0) / len(seen))
        variance = np.maximum(own - ((across @ inverse) * across).sum(axis=1), 1e-8)
        return level + across @ weights, np.sqrt(variance[:, None] * surprise)

    def doublings_from(self, index: int) -> np.ndarray:
        """How far each setting is from this one. Another choice counts as a doubling."""
        squares = ((self._amounts - self._amounts[:, index, None]) ** 2).sum(axis=0)
        return np.sqrt(squares + sum(ids != ids[index] for ids in self._choices.values()))

    def at_least(self, index: int) -> np.ndarray:
        """Which settings have this one's choices, and limits and a load that are no lower."""
        same = [ids == ids[index] for ids in self._choices.values()]
        return np.all([*same, *(self._amounts >= self._amounts[:, index, None])], axis=0)

    def _covariance(self, a: np.ndarray, b: np.ndarray, steps: np.ndarray) -> np.ndarray:
        squares = sum(((row[a] - row[b]) ** 2 for row in self._amounts), np.zeros(np.broadcast(a, b).shape))

        def near(doublings: float) -> np.ndarray:
            return np.exp(-squares / (2 * doublings**2))

        total, differing, broad = ANY_SETTING**2 + STEP_TIME**2 * steps[a] * steps[b], 0, (1 + near(3)) / 2
        for key, ids in self._choices.items():
            same = ids[a] == ids[b]
            total, differing = total + CHOICES.get(key, OTHER_CHOICE) ** 2 * same * broad, differing + ~same
        return total + (SMOOTH**2 * near(2) + LOCAL**2 * near(0.4)) * 0.97**differing


def below(z: np.ndarray) -> np.ndarray:
    """The chance that a standard normal draw is below `z`, to within 0.0003."""
    return (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2


def expected_excess(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Of a normal draw over zero."""
    z = mean / deviation
    return np.maximum(mean * below(z) + deviation * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi), 0)
