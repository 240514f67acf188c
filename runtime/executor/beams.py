"""Beam search, with the scoring and the stopping rule that `transformers` has by default."""

from dataclasses import replace
from typing import NamedTuple

import torch

from llmctl.runtime.scheduler.request import CompletionOutput
from llmctl.runtime.scheduler.sequence import Sequence


class Hypothesis(NamedTuple):
    score: float
    token_ids: list[int]
    logprobs: list[float]


class BeamSearch:
    """The beams run as sequences of their own. The request's outputs are filled in only at the end."""

    def __init__(self, template: Sequence) -> None:
        self._params, self._stop_ids = template.params, template.stop_ids
        self._width = template.params.beam_width
        output = CompletionOutput(0, logprobs=[])
        self.beams = [replace(template, output=output, detokenizer=None, search=self, num_seats=self._width)]
        self.finished: list[Hypothesis] = []
        self.times: list[float] = []
        self._totals = [0.0]

    def advance(self, logits: torch.Tensor, now: float) -> list[tuple[Sequence, Sequence]]:
        """From a row of logits for each beam: the next beams, each after its parent; none at the end."""
        self.times.append(now)
        logprobs = logits.float().log_softmax(1)
        totals = (logprobs + torch.tensor(self._totals, device=logits.device)[:, None]).flatten()
        # Enough that a full set goes on even if every beam's likeliest tokens end it.
        best = totals.topk(min(self._width * max(2, 1 + len(self._stop_ids)), len(totals)))
        candidates = zip(
            best.values.tolist(),
            best.indices.tolist(),
            logprobs.flatten()[best.indices].tolist(),
            strict=True,
        )
        length_factor = len(self.times) ** -self._params.length_penalty
        children: list[tuple[Sequence, Sequence]] = []
        self._totals = []
        for rank, (total, index, logprob) in enumerate(candidates):
            parent, token = self.beams[index // logits.shape[1]], index % logits.shape[1]
            path = [*parent.output.token_ids, token], [*(parent.output.logprobs or ()), logprob]
            if token in self._stop_ids or len(parent.tokens) + 1 >= parent.max_len:
                if rank < self._width:
                    self.finished.append(Hypothesis(total * length_factor, *path))
            elif len(children) < self._width:
                output = CompletionOutput(0, token_ids=path[0], logprobs=path[1])
                child = replace(
                    parent,
                    output=output,
                    tokens=parent.tokens[:],
                    keys=parent.keys[:],
                    num_seats=1,
                    pending=-1,
                )
                child.tokens.append(token)
                children.append((parent, child))
                self._totals.append(total)
        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[: self._width]
        full = len(self.finished) == self._width
        if not children or (full and self._totals[0] * length_factor <= self.finished[-1].score):
            return []
        children[0][1].num_seats += self._width - len(children)  # A tiny vocabulary fills the beams slowly.
        self.beams = [child for _, child in children]
        return children
