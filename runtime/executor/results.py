"""What sampling a step gives: first as tensors on their way to the host, then as plain numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.executor.sampler import DRAW

Likeliest = tuple[np.ndarray, torch.Tensor, torch.Tensor]
"""Some rows, then their likeliest tokens' ids and log-probabilities."""
Scored = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Some prompt tokens' log-probabilities, then the likeliest ids and theirs."""


class Candidates(NamedTuple):
    """The likeliest tokens at one place, the likeliest first."""

    ids: np.ndarray
    logprobs: np.ndarray

    def top(self, count: int) -> dict[int, float]:
        """The first few, without those that are forbidden."""
        pairs = zip(self.ids[:count].tolist(), self.logprobs[:count].tolist(), strict=True)
        return {token: logprob for token, logprob in pairs if logprob > -np.inf}


class Scores(NamedTuple):
    """Of some neighbouring tokens of a prompt."""

    logprobs: np.ndarray
    top: list[dict[int, float]]


@dataclass(slots=True)
class Results:
    time: float
    """When they were ready, on the clock of `time.perf_counter`."""
    tokens: list[int]
    logprobs: list[float]
    """For each draw. One that is not finite says that the draw failed."""
    candidates: dict[int, Candidates]
    """By row."""
    scores: list[Scores]
    lanes: list[list[int]]


@dataclass(slots=True)
class Sampled:
    """Host tensors, which the device may still be filling."""

    draws: torch.Tensor
    candidates: list[Likeliest]
    scores: list[Scored]
    wait: Callable[[], float]
    """Returns once they are filled, with the time at which they were."""
    lanes: torch.Tensor | None = None
    """Of the step's proposal."""

    def read(self) -> Results:
        time, draws = self.wait(), self.draws.numpy().view(DRAW)[:, 0]
        candidates = {
            row: each
            for rows, *top in self.candidates
            for row, each in zip(rows.tolist(), _rows(*top), strict=True)
        }
        scores = [
            Scores(
                own.numpy(), [each.top(ids.shape[1]) for each in _rows(ids, logprobs)] if ids.numel() else []
            )
            for own, ids, logprobs in self.scores
        ]
        lanes = [] if self.lanes is None else self.lanes.tolist()
        return Results(time, draws["token"].tolist(), draws["logprob"].tolist(), candidates, scores, lanes)


def _rows(ids: torch.Tensor, logprobs: torch.Tensor) -> list[Candidates]:
    return list(map(Candidates, ids.numpy(), logprobs.numpy()))
