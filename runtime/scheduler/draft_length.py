"""How many tokens to draft: the length that gives the most tokens a second, by what was measured."""

import math
from collections import defaultdict, deque

import numpy as np

TIMED_STEPS = 3
"""A length is chosen for so many steps, and one more that leads into them."""
KEPT_TIMES = 48
"""Of each length's steps."""
TRIALS_SHARE = 0.015
"""Of all the time, at most this much is lost to trying other lengths than the best."""
MEMORY = 256
"""About how many drafts the acceptance at each depth remembers."""
UNLUCKY = 3
"""After n drafts in a row have failed, the next one's chance is taken to be at most this over n. It is the
95% bound, and ends the drafting far sooner than the memory fades."""


class DraftLength:
    """Step times are kept for each length and size of batch, and acceptance for each depth of a draft."""

    def __init__(self, longest: int) -> None:
        self._tried, self._accepted = [0.0] * longest, [0.0] * longest
        self._num_failed = 0
        self._seconds: dict[int, dict[int, deque[float]]] = defaultdict(dict)
        self._tried_at: dict[tuple[int, int], int] = {}
        self._best, self._best_rate, self._credit = 0, 0.0, 0.0
        self._chosen, self._steps_left = 0, 0

    def choose(self, batch: int, longest: int) -> int:
        """The length to draft now, of at most `longest`."""
        if not self._steps_left:
            self._chosen, self._steps_left = self._next(_size(batch), longest), TIMED_STEPS + 1
        self._steps_left -= 1
        return min(self._chosen, longest)

    def count(self, batch: int, verdicts: list[tuple[int, int]]) -> None:
        """A step verified drafts, of which these many were there and accepted. Other sequences had none."""
        reached = batch
        self._num_failed = 0 if any(accepted for _, accepted in verdicts) else self._num_failed + batch
        for depth in range(len(self._tried)):
            accepted = sum(accepted > depth for _, accepted in verdicts)
            kept = max(0.0, 1 - reached / MEMORY)
            self._tried[depth] = kept * self._tried[depth] + reached
            self._accepted[depth] = kept * self._accepted[depth] + accepted
            if not (reached := sum(verified > depth + 1 <= accepted for verified, accepted in verdicts)):
                return

    def time(self, batch: int, verified: int, proposed: int, seconds: float, *, caught_up: bool) -> None:
        """A step without prompts took so long. In one that `caught_up`, the drafter also read old tokens."""
        timed = self._seconds[_size(batch)]
        if verified == proposed and not caught_up:
            timed.setdefault(verified, deque(maxlen=KEPT_TIMES)).append(seconds)
        if not caught_up:  # A stall of the machine is no cost of a trial.
            seconds = min(seconds, 2 * max(map(min, timed.values()), default=seconds))
        self._credit += TRIALS_SHARE * seconds
        if self._best_rate and not verified == proposed == self._best:
            self._credit -= seconds - self._tokens()[verified] / self._best_rate
        self._credit = min(self._credit, 0.0)

    def _next(self, size: int, longest: int) -> int:
        """The best length or, if the last trial has been paid for, the stalest of those worth trying."""
        rates = {length: rate for length, rate in self._rates(size).items() if length <= longest}
        self._best = max(rates, key=rates.__getitem__, default=min(self._best, longest))
        self._best_rate = rates.get(self._best, 0.0)
        if rates and 0 not in rates:
            return 0
        if not rates or self._credit < 0:
            return self._best
        others = {0, self._best - 1, self._best + 1, longest} - {-1, self._best, longest + 1}
        trial = min(sorted(others, reverse=True), key=lambda each: self._tried_at.get((size, each), 0))
        self._tried_at[size, trial] = 1 + max(self._tried_at.values(), default=0)
        return trial

    def _rates(self, size: int) -> dict[int, float]:
        """A sequence's tokens a second, for the lengths that have been timed and those between them."""
        kept = sorted(self._seconds[size].items())
        timed = {length: _typical(list(own)) for length, own in kept if len(own) >= TIMED_STEPS}
        if not timed:
            return {}
        tokens, lengths = self._tokens(), range(min(timed), max(timed) + 1)
        seconds = np.interp(lengths, list(timed), list(timed.values())).tolist()
        return {
            length: tokens[length] / max(each, 1e-9) for length, each in zip(lengths, seconds, strict=True)
        }

    def _tokens(self) -> list[float]:
        """What a step yields, by its draft length. A depth seldom reached is taken to be like the last."""
        tokens, chance, reached = [1.0], 0.5, 1.0
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            chance = (accepted + 2 * chance) / (tried + 2)
            reached *= chance if len(tokens) > 1 else min(chance, UNLUCKY / max(self._num_failed, 1))
            tokens.append(tokens[-1] + reached)
        return tokens


def _typical(times: list[float]) -> float:
    """Quick to fall and slow to rise, since a busy host slows tens of steps in a row.

    It is not the least, which is mostly that of a step after one that the host read late.
    """
    return min(sorted(times)[(len(times) - 1) // 3], sorted(times[-TIMED_STEPS:])[TIMED_STEPS // 2])


def _size(batch: int) -> int:
    """Batches that differ by less than a quarter share their step times."""
    return round(math.log(batch, 1.25))
