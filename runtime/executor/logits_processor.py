"""Carries out a step's `SamplePlan` on the device, and never waits for it."""

from functools import partial

import numpy as np
import torch

from llmctl.runtime.executor.copies import to_device, to_host
from llmctl.runtime.executor.results import Likeliest, Scored
from llmctl.runtime.executor.sampler import mask, penalize, sample
from llmctl.runtime.scheduler.sample_plan import (
    MAX_COUNT,
    Counts,
    EditedRows,
    MaskedRows,
    SamplePlan,
    ScoredRows,
)


class LogitsProcessor:
    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self._to_device = partial(to_device, device=device)
        self._counts = torch.empty((num_slots + 1, vocab_size), dtype=torch.int16, device=device)
        """What each slot's sequence has seen of each token, for its penalties. The last slot is spare."""
        self._kept: dict[str, tuple[bytes, torch.Tensor]] = {}

    def mask(self, logits: torch.Tensor, masked: MaskedRows) -> None:
        mask(logits, self._keep("masked", masked.rows), self._to_device(masked.masks))

    def sample(
        self, logits: torch.Tensor, settings: torch.Tensor, plan: SamplePlan, draws: torch.Tensor
    ) -> tuple[torch.Tensor, list[Likeliest], list[Scored]]:
        """Fill `draws` from the first rows of `logits`. Returns the first fields of `Sampled`."""
        if not (plan.edited and _are_all(plan.edited[0].rows, len(draws))):
            sample(logits[: len(draws)], settings, draws)
        candidates = []
        for edited in plan.edited:
            scores = self._redraw(logits, settings, edited, draws)
            if edited.top:
                candidates.append((edited.rows, *self._likeliest(scores.log_softmax(1), edited.top)))
        scored = [self._score(logits, rows) for rows in plan.scored]
        return to_host(draws), candidates, scored

    def _redraw(
        self, logits: torch.Tensor, settings: torch.Tensor, edited: EditedRows, draws: torch.Tensor
    ) -> torch.Tensor:
        """Edits are made in float32. In 16 bits, a large bias would round tokens' differences away."""
        rows = None if _are_all(edited.rows, len(draws)) else self._keep("rows", edited.rows)
        if rows is None:
            scores = logits[: len(draws)].to(torch.float32, copy=True)
        else:
            scores = logits.index_select(0, rows).float()
        if len(edited.places):
            scores.view(-1).index_add_(
                0, self._keep("places", edited.places), self._keep("amounts", edited.amounts)
            )
        if edited.penalties is not None:
            slots = self._keep("slots", edited.slots)
            self._load_counts(edited.counts)
            penalize(scores, self._counts, slots, self._keep("penalties", edited.penalties))
        if rows is None:
            own = sample(scores, settings, draws)
        else:
            own = sample(scores, settings.index_select(0, rows))
            draws.index_copy_(0, rows, own)
        if edited.penalties is not None:
            places, counts = torch.add(own[:, 0], slots, alpha=scores.shape[1]), self._counts.view(-1)
            counts.index_copy_(0, places, counts.index_select(0, places).clamp_(0, MAX_COUNT - 1).add_(1))
        return scores

    def _keep(self, name: str, values: np.ndarray) -> torch.Tensor:
        """On the device. Steps in a row mostly have the same, which then need no copy."""
        content = values.tobytes()
        if name not in self._kept or self._kept[name][0] != content:
            self._kept[name] = content, self._to_device(values)
        return self._kept[name][1]

    def _load_counts(self, loads: list[Counts]) -> None:
        if loads:
            places = np.concatenate([slot * self._counts.shape[1] + ids for slot, ids, _ in loads])
            counts = np.concatenate([each.counts for each in loads])
            self._counts.index_fill_(0, self._to_device(np.array([each.slot for each in loads])), 0)
            self._counts.view(-1).index_copy_(0, self._to_device(places), self._to_device(counts))

    def _score(self, logits: torch.Tensor, rows: ScoredRows) -> Scored:
        logprobs = logits[rows.first : rows.first + len(rows.targets)].log_softmax(1, dtype=torch.float32)
        own = logprobs.gather(1, self._to_device(rows.targets)[:, None])[:, 0]
        return to_host(own), *self._likeliest(logprobs, rows.top)

    def _likeliest(self, logprobs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        if not count:
            return torch.empty(0), torch.empty(0)
        values, ids = logprobs.topk(count)
        return to_host(ids), to_host(values)


def _are_all(rows: np.ndarray, count: int) -> bool:
    """Whether these are several rows, and all that are drawn from, in their order."""
    return len(rows) == count > 1 and rows.tolist() == list(range(count))
