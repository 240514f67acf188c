"""The plain description of a forward pass, which the scheduler hands to the runner."""

from dataclasses import dataclass, field

import numpy as np

from llmctl.runtime.scheduler.adapter_pages import StepAdapters
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.drafting import Draft


@dataclass(slots=True)
class Step:
    """Logits have a row for each sequence's last known token, then each draft token, then each scored one.

    The first two kinds of row each get a draw.
    """

    tables: np.ndarray
    """For each group of layers, a row of block ids for each slot. A recurrent state is its row's first."""
    settings: np.ndarray
    """The sampler's settings for each slot."""
    slots: np.ndarray
    starts: np.ndarray
    """Each sequence's first position in this step."""
    counts: np.ndarray
    """How many of its known tokens each sequence computes. Those with only one come first."""
    token_ids: list[int]
    """Those tokens, packed. A negative id, `-1 - row`, stands for that row's draw in the step before."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    """Guesses that follow some sequences' known tokens. They leave no trace in the KV cache."""
    scored: list[int] = field(default_factory=list)
    """The sequences that need logits for all their rows."""
    transfers: list[Transfer] = field(default_factory=list)
    adapters: StepAdapters | None = None

    @property
    def num_drafted(self) -> int:
        return sum(len(draft.tokens) for draft in self.drafts.values())

    @property
    def num_draws(self) -> int:
        return len(self.slots) + self.num_drafted

    @property
    def num_logits(self) -> int:
        return self.num_draws + int(self.counts[self.scored].sum())

    def draft_rows(self) -> dict[int, range]:
        """The rows of the logits that follow each draft's tokens, by the row of its sequence."""
        rows, first = {}, len(self.slots)
        for row, draft in self.drafts.items():
            rows[row] = range(first, first := first + len(draft.tokens))
        return rows
