"""Beam search, with the scoring and the stopping rule that `transformers` has by default."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llmctl.runtime.scheduler.sequence import Sequence


class Choice(NamedTuple):
    """One token of a beam."""

    token_id: int
    logprob: float
    time: float
    top: dict[int, float] | None


class Hypothesis(NamedTuple):
    score: float
    path: list[Choice]


class BeamSearch:
    """The beams run as sequences of their own. The request's outputs are known only at the end."""

    def __init__(self, root: Sequence) -> None:
        self.beams = [root]
        self.finished: list[Hypothesis] = []
        self._sampling, self._width = root.sampling, root.sampling.beam_width
        self._paths: list[list[Choice]] = [[]]
        self._totals = [0.0]

    def advance(
        self, ids: np.ndarray, logprobs: np.ndarray, tops: list[dict[int, float] | None], time: float
    ) -> list[tuple[Sequence, Sequence]]:
        """From a row of the likeliest tokens for each beam: the next beams, each after its parent.

        There are none once the search has ended.
        """
        totals = (logprobs + np.array(self._totals, np.float32)[:, None]).ravel()
        best = np.argsort(-totals, kind="stable")[: self.beams[0].num_candidates]
        length_factor = (len(self._paths[0]) + 1) ** -self._sampling.length_penalty
        children: list[tuple[Sequence, Sequence]] = []
        paths, self._totals = [], []
        for rank, index in enumerate(best[np.isfinite(totals[best])].tolist()):
            if len(children) == self._width:  # The rest rank too low to finish, too.
                break
            beam, token, total = index // ids.shape[1], int(ids.flat[index]), float(totals[index])
            parent = self.beams[beam]
            path = [*self._paths[beam], Choice(token, float(logprobs.flat[index]), time, tops[beam])]
            if token in self._sampling.stop_ids or len(parent.tokens) + 1 >= parent.max_len:
                if rank < self._width:
                    self.finished.append(Hypothesis(total * length_factor, path))
            else:
                child = replace(parent, tokens=parent.tokens[:], keys=parent.keys[:], num_slots=1)
                child.tokens.append(token)
                children.append((parent, child))
                paths.append(path)
                self._totals.append(total)
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[: self._width]
        full = len(self.finished) == self._width
        if not children or (full and self._totals[0] * length_factor <= self.finished[-1].score):
            return []
        children[0][1].num_slots += self._width - len(children)  # A tiny vocabulary fills the beams slowly.
        self.beams, self._paths = [child for _, child in children], paths
        return children
