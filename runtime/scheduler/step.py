"""The plain description of a forward pass, which the scheduler hands to the runner."""

from dataclasses import dataclass, field

import numpy as np

from llmctl.runtime.scheduler.adapter_pages import StepAdapters
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.drafting import DRAWN, Draft


@dataclass(slots=True)
class Chains:
    """Sequences whose tokens are in the device's lanes. They start later by the drafts that were accepted."""

    rows: np.ndarray
    lanes: np.ndarray
    unsure: np.ndarray
    """The most that were."""
    column: int = DRAWN
    """Where a lane has the first token, if none was."""
    replays: bool = False
    """A recurrent state has not taken in the accepted drafts, so they come first, and spare rows last."""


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
    """Guesses that follow some sequences' known tokens. Only those of `chains` enter the KV cache."""
    scored: list[int] = field(default_factory=list)
    """The sequences that need logits for all their rows."""
    transfers: list[Transfer] = field(default_factory=list)
    adapters: StepAdapters | None = None
    chains: Chains | None = None
    ahead: int = 0
    """The most positions past a sequence's known tokens that the step and its drafter write."""
    following: dict[int, int] = field(default_factory=dict)
    """The next token of each sequence whose known tokens go on past this step."""

    @property
    def has_trees(self) -> bool:
        return bool(self.drafts) and not self.chains

    def drafted(self) -> np.ndarray:
        """The length of each sequence's draft."""
        lengths = np.zeros(len(self.counts), np.int64)
        for row, draft in self.drafts.items():
            lengths[row] = len(draft.tokens)
        return lengths

    def rows(self) -> np.ndarray:
        """How many rows each sequence has: its known tokens, then its draft."""
        if not (self.drafts or self.chains):
            return self.counts
        rows = self.counts + self.drafted()
        if self.chains and self.chains.replays:
            rows[self.chains.rows] += self.chains.unsure
        return rows

    @property
    def num_rows(self) -> int:
        replayed = int(self.chains.unsure.sum()) if self.chains and self.chains.replays else 0
        return len(self.token_ids) + self.num_drafted + replayed

    @property
    def num_drafted(self) -> int:
        return sum([len(draft.tokens) for draft in self.drafts.values()]) if self.drafts else 0

    @property
    def num_draws(self) -> int:
        return len(self.slots) + self.num_drafted

    @property
    def num_logits(self) -> int:
        return self.num_draws + (int(self.counts[self.scored].sum()) if self.scored else 0)

    def draft_rows(self) -> dict[int, range]:
        """The rows of the logits that follow each draft's tokens, by the row of its sequence."""
        rows, first = {}, len(self.slots)
        for row, draft in self.drafts.items():
            rows[row] = range(first, first := first + len(draft.tokens))
        return rows
