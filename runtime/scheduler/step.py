"""The plain description of a step, which the scheduler hands to the runner."""

from dataclasses import dataclass, field

import numpy as np

from llmctl.runtime.executor.penalties import LogitEdits
from llmctl.runtime.scheduler.adapter_pages import StepAdapters
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.drafting import Draft


@dataclass(slots=True)
class Step:
    """Logits have a row for each sequence's last known token, then each draft token, then each scored one.

    The first two kinds of row each get a draw.
    """

    tables: np.ndarray
    """For each group of layers, a row of block ids for each seat."""
    settings: np.ndarray
    """The sampler's settings for each seat."""
    seats: np.ndarray
    starts: np.ndarray
    """Each sequence's first position in this step."""
    counts: np.ndarray
    """How many of its known tokens each sequence computes. Those with only one come first."""
    token_ids: list[int]
    """Those tokens, packed. A negative id, `-1 - row`, stands for that row's draw in the step before."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    """Guesses that follow some sequences' known tokens. They are never cached."""
    scored: list[int] = field(default_factory=list)
    """The sequences that need logits for all their rows."""
    transfers: list[Transfer] = field(default_factory=list)
    adapters: StepAdapters | None = None
    edits: LogitEdits | None = None
    reads_logits: bool = False
    """Whether the executor needs the logits themselves."""

    @property
    def num_drafted(self) -> int:
        return sum(len(draft.tokens) for draft in self.drafts.values())

    @property
    def num_draws(self) -> int:
        return len(self.seats) + self.num_drafted

    @property
    def num_logits(self) -> int:
        return self.num_draws + int(self.counts[self.scored].sum())
