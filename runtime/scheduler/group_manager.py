"""What the manager of one group of layers does. There is a kind for each kind of cache spec."""

from abc import ABC, abstractmethod

import numpy as np

from llmctl.recipes.runtime_options import KvCacheConfig
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.block_pool import BlockPool
from llmctl.runtime.scheduler.memory_plan import GroupPlan
from llmctl.runtime.scheduler.prefix_index import Entry, EventLog, PrefixIndex
from llmctl.runtime.scheduler.sequence import Sequence

Hit = dict[int, Entry]
"""The cached blocks that a sequence can start from, by their place in it."""


class GroupManager(ABC):
    """A running sequence's blocks of this group are `sequence.blocks[number]`, and its row of `table`."""

    needs_every_block = False
    """Whether a prefix is of no use beyond its first block that is not cached."""

    def __init__(
        self,
        number: int,
        plan: GroupPlan,
        table: np.ndarray,
        limits: Limits,
        options: KvCacheConfig,
        events: EventLog,
    ) -> None:
        self.number, self.spec, self.table = number, plan.spec, table
        self.limits, self.block_size = limits, limits.tokens_per_block
        self.pool = BlockPool(
            number,
            self._new_index(events),
            plan.num_blocks,
            plan.num_host_blocks,
            options.secondary_offload_min_priority,
        )

    @abstractmethod
    def _new_index(self, events: EventLog) -> PrefixIndex: ...

    @abstractmethod
    def needs(self, sequence: Sequence, length: int, num_hit: int = 0) -> int:
        """The most free blocks that it will yet take on its way to `length`.

        One that is not running yet would start after `num_hit` blocks.
        """

    @abstractmethod
    def hit(self, found: list[Entry | None], count: int) -> Hit | None:
        """What it takes to start after `count` blocks, if all of that is among those found."""

    def num_revived(self, hit: Hit) -> int:
        """The free blocks that starting from a hit takes, beyond `needs`."""
        return 0

    @abstractmethod
    def attach(self, hit: Hit, count: int) -> list[int]:
        """Hold and return the blocks of a sequence that starts after `count` blocks."""

    @abstractmethod
    def extend(self, sequence: Sequence, length: int) -> None:
        """Get ready to compute its tokens from `num_computed` up to `length`."""

    def publish(self, sequence: Sequence, start: int, step: int) -> None:  # noqa: B027
        """Offer for reuse what it has computed from the token `start` on, which is written by that step."""

    def publish_rest(self, sequence: Sequence, step: int) -> None:  # noqa: B027
        """Offer for reuse what a sequence that ends has beyond its last full block."""

    def release(self, sequence: Sequence) -> None:
        for block in filter(
            None, reversed(sequence.blocks[self.number])
        ):  # A prefix outlives what follows it.
            self.pool.release(block)

    def _own_last_block(self, sequence: Sequence) -> None:
        """Beams share their blocks, until they write to one."""
        blocks = sequence.blocks[self.number]
        if self.pool.holders[shared := blocks[-1]] > 1:
            blocks[-1] = self.table[sequence.slot, len(blocks) - 1] = self.pool.copy(shared)
            self.pool.release(shared)

    def _entry(self, sequence: Sequence, at: int, block: int, step: int) -> Entry:
        """For a block that stands for the sequence's tokens to the end of its block number `at`."""
        size = self.block_size
        parent, tokens = (
            sequence.key(at, size),
            sequence.tokens[at * size : min(at * size + size, sequence.num_cached)],
        )
        key = sequence.key(at + 1, size) if len(tokens) == size else sequence.digest(parent, tokens)
        return Entry(key, parent, tokens, sequence.sampling.cache_priority, step, block)
