"""The blocks of attention layers: one for each part of a sequence that they can still see."""

from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.scheduler.block_pool import PADDING_BLOCK
from llmctl.runtime.scheduler.group_manager import GroupManager, Hit
from llmctl.runtime.scheduler.memory_plan import most_blocks
from llmctl.runtime.scheduler.prefix_index import Entry, EventLog, PrefixIndex
from llmctl.runtime.scheduler.sequence import Sequence

LONG_AGO = -1
"""The step that wrote a block that has left the window."""


class PagedManager(GroupManager):
    spec: PagedKV

    @property
    def needs_every_block(self) -> bool:  # type: ignore[override]
        return not self.spec.window

    def _new_index(self, events: EventLog) -> PrefixIndex:
        return PrefixIndex(events, self.spec.window)

    def needs(self, sequence: Sequence, length: int, num_hit: int = 0) -> int:
        limits, known, forks = self.limits, len(sequence.tokens), sequence.num_slots - 1
        reached = len(sequence.blocks[self.number]) if sequence.blocks else num_hit
        total = limits.blocks_for(length)
        ahead = max(total - reached, 0)
        if sequence.beam_group is not None and reached and not forks:
            ahead += 1  # It may have to copy its last block.
        chunk = min(max(known - sequence.num_computed, sequence.max_stride), limits.max_num_tokens)
        own = min(ahead, most_blocks(self.spec, length, chunk, limits) + 1)
        if not forks:
            return own
        return own + forks * (
            min(total - known // self.block_size, most_blocks(self.spec, length, 1, limits)) + 1
        )

    def hit(self, found: list[Entry | None], count: int) -> Hit | None:
        hidden = self._out_of_sight(count * self.block_size)
        needed = [*range(hidden.start), *range(hidden.stop, count)] if hidden else range(count)
        hit = {at: entry for at in needed if (entry := found[at])}
        return hit if len(hit) == len(needed) else None

    def num_revived(self, hit: Hit) -> int:
        return sum(not self.pool.is_held(entry) for entry in hit.values())

    def attach(self, hit: Hit, count: int) -> list[int]:
        self.pool.hold(list(hit.values()))
        return [hit[at].block if at in hit else PADDING_BLOCK for at in range(count)]

    def extend(self, sequence: Sequence, length: int) -> None:
        """Also frees the blocks that have left the window."""
        start, blocks, row = sequence.num_computed, sequence.blocks[self.number], self.table[sequence.slot]
        for at in reversed(self._out_of_sight(start)):
            if blocks[at] == PADDING_BLOCK:
                break
            self._publish(sequence, at, LONG_AGO)
            self.pool.release(blocks[at])
            blocks[at] = row[at] = PADDING_BLOCK
        if start % self.block_size:
            self._own_last_block(sequence)
        for at in range(len(blocks), self.limits.blocks_for(length)):
            blocks.append(self.pool.allocate())
            row[at] = blocks[at]

    def publish(self, sequence: Sequence, start: int, step: int) -> None:
        """A block may be shared in the very step that fills it, since a layer writes before it attends."""
        for at in range(start // self.block_size, sequence.num_cached // self.block_size):
            self._publish(sequence, at, step)

    def publish_rest(self, sequence: Sequence, step: int) -> None:
        last, rest = divmod(sequence.num_cached, self.block_size)
        if rest and self.pool.holders[sequence.blocks[self.number][last]] == 1:
            self._publish(sequence, last, step)

    def _publish(self, sequence: Sequence, at: int, step: int) -> None:
        block = sequence.blocks[self.number][at]
        if block != PADDING_BLOCK and sequence.root is not None:
            self.pool.publish(self._entry(sequence, at, block, step))

    def _out_of_sight(self, position: int) -> range:
        """The blocks that no token from `position` on can see."""
        window, size = self.spec.window, self.block_size
        return range(cdiv(self.spec.sinks, size), (position + 1 - window) // size if window else 0)
