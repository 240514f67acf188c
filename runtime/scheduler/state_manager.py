"""The states of recurrent layers. Here a block is one whole state: a running sequence's, or a snapshot.

A state stands for all the tokens before it, and can't be rewound. So a prefix is reused only up to a block
border at which some sequence's state was copied. Snapshots take whatever room running sequences leave.
"""

from functools import cached_property

from llmctl.runtime.scheduler.group_manager import GroupManager, Hit
from llmctl.runtime.scheduler.prefix_index import Entry, EventLog, PrefixIndex
from llmctl.runtime.scheduler.sequence import Sequence


class StateManager(GroupManager):
    @cached_property
    def _latest(self) -> dict[Sequence, Entry]:
        """Each running sequence's latest snapshot. The next replaces it, so a long output keeps one."""
        return {}

    def _new_index(self, events: EventLog) -> PrefixIndex:
        return PrefixIndex(EventLog(0), 0)  # Events describe blocks of keys and values.

    def needs(self, sequence: Sequence, length: int, num_hit: int = 0) -> int:
        owns_one = bool(sequence.blocks) and self.pool.holders[sequence.blocks[self.number][0]] == 1
        return sequence.num_slots - owns_one

    def hit(self, found: list[Entry | None], count: int) -> Hit | None:
        return {count - 1: snapshot} if (snapshot := found[count - 1]) else None

    def attach(self, hit: Hit, count: int) -> list[int]:
        pool, snapshot = self.pool, hit.get(count - 1)
        if snapshot is None:
            return [pool.allocate()]
        if pool.num_free == 1:
            return [pool.take_over(snapshot)]
        pool.hold([snapshot])
        block = pool.copy(snapshot.block)
        pool.release(snapshot.block)
        return [block]

    def extend(self, sequence: Sequence, length: int) -> None:
        """At a block border, a snapshot is taken before the step that moves on from there."""
        self._own_last_block(sequence)
        count, rest = divmod(sequence.num_computed, self.block_size)
        is_forked = sequence.beam_group is not None and sequence.decoding
        if count and not rest and sequence.root is not None and not is_forked:
            self._snapshot(sequence, count)

    def release(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)
        super().release(sequence)

    def _snapshot(self, sequence: Sequence, count: int) -> None:
        pool = self.pool
        if sequence.key(count, self.block_size) in pool.index.entries:
            return
        if earlier := self._latest.pop(sequence, None):
            pool.discard(earlier)
        if pool.num_free:
            snapshot = self._entry(sequence, count - 1, pool.copy(sequence.blocks[self.number][0]), step=-1)
            pool.publish(snapshot)
            pool.release(snapshot.block)
            if sequence.num_computed not in sequence.snapshot_at:
                self._latest[sequence] = snapshot
