"""Drafts that repeat what followed a sequence's last few tokens earlier in it."""

import numpy as np
import torch

from llmctl.runtime.executor.copies import to_device
from llmctl.runtime.executor.drafter import Accepted, Drafter
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.drafting import ACCEPTED, DRAWN
from llmctl.runtime.scheduler.sample_plan import Proposal


class NGramDrafter(Drafter):
    capturable = True

    def __init__(self, setup: Setup, longest: int) -> None:
        shape, self._longest = (setup.limits.max_batch_size, setup.limits.max_seq_len), longest
        self._history = torch.empty(shape, dtype=torch.int32, device=setup.device)
        """The tokens of each slot's sequence."""

    def feed(self, proposal: Proposal) -> None:
        for lane, start, token_ids in proposal.feeds:
            history = self._history[proposal.table[lane, Proposal.SLOT]]
            history[start : start + len(token_ids)] = to_device(token_ids, history.device)

    def draft(self, accepted: Accepted) -> None:
        _, table, lanes = accepted
        if lanes.is_cuda:
            from llmctl.runtime.kernels.drafts import draft_ngrams

            draft_ngrams(lanes, self._history, table, self._longest)
        else:
            draft_reference(lanes, self._history, table, self._longest)


def draft_reference(lanes: torch.Tensor, history: torch.Tensor, table: torch.Tensor, longest: int) -> None:
    """Add each lane's drawn tokens to its history, and draft from the earliest of the longest matches.

    A match near the end is a loop, which the draft goes round. With no match, the last token is one.
    """
    for lane, own in zip(lanes.numpy(), table.tolist(), strict=True):
        if count := own[Proposal.PROPOSED]:
            known, new = own[Proposal.LENGTH], lane[ACCEPTED] + 1
            tokens = history[own[Proposal.SLOT], : known + new].numpy()
            tokens[known:] = lane[DRAWN : DRAWN + new]
            ends, end = np.arange(len(tokens) - 1), len(tokens) - 2
            for back in range(min(longest, len(ends))):
                if not len(longer := ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]):
                    break
                ends, end = longer, longer[0]
            lane[DRAWN + new : DRAWN + new + count] = np.resize(tokens[end + 1 :][:count], count)
