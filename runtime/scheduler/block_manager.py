"""Gives sequences their cache blocks, reusing those of a known prefix."""

from collections.abc import Callable, Iterable

import numpy as np

from llmctl.recipes.runtime_options import KvCacheConfig
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.block_pool import PADDING_BLOCK, BlockPool, Transfer
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.prefix_index import Entry, EventLog, PrefixIndex
from llmctl.runtime.scheduler.sequence import Sequence


class BlockManager:
    """A running sequence has a seat, and in each group a table with a block for each part it can still see.

    `horizon` gives the length up to which a sequence is promised its blocks.
    """

    def __init__(
        self, limits: Limits, plan: MemoryPlan, options: KvCacheConfig, horizon: Callable[[Sequence], int]
    ) -> None:
        self.events = EventLog(options.event_buffer_max_size)
        self.windows = [group.window for group in plan.groups]
        self.pools = [
            BlockPool(
                number,
                PrefixIndex(self.events, group.window.size),
                group.num_blocks,
                group.num_host_blocks,
                options.secondary_offload_min_priority,
            )
            for number, group in enumerate(plan.groups)
        ]
        width = limits.blocks_for(limits.max_seq_len)
        self.tables = np.zeros((len(self.pools), limits.max_batch_size, width), np.int32)
        self.free_seats = list(reversed(range(limits.max_batch_size)))
        self._limits, self._size, self._options, self._horizon = (
            limits,
            limits.tokens_per_block,
            options,
            horizon,
        )
        self._step = 0

    def can_ever_fit(self, sequence: Sequence) -> bool:
        needs = self._needs(sequence, sequence.max_len, 0)
        return all(need <= pool.capacity for need, pool in zip(needs, self.pools, strict=True))

    def promised(self, sequences: Iterable[Sequence]) -> list[int]:
        """The free blocks of each group that these running sequences may still take."""
        needs = [self._needs(each, self._horizon(each), len(each.blocks[0])) for each in sequences]
        return [sum(need[group] for need in needs) for group in range(len(self.pools))]

    def can_keep(self, promised: list[int]) -> bool:
        return all(count <= pool.num_free for count, pool in zip(promised, self.pools, strict=True))

    def admit(self, sequence: Sequence, promised: list[int], *, reuse: bool = True) -> bool:
        """Seat a sequence if its promise can be kept beside `promised`, to which it is then added."""
        count, hits = self._cached_prefix(sequence, reuse and not sequence.scores_prompt)
        needs = self._needs(sequence, self._horizon(sequence), count)
        after = [before + need for before, need in zip(promised, needs, strict=True)]
        # A hit on a block that nobody holds takes a free block too.
        revived = [
            sum(not pool.is_held(e) for e in hit.values()) for pool, hit in zip(self.pools, hits, strict=True)
        ]
        if not self.can_keep([a + b for a, b in zip(after, revived, strict=True)]):
            return False
        promised[:] = after
        for pool, hit in zip(self.pools, hits, strict=True):
            pool.hold(list(hit.values()))
        sequence.blocks = [
            [hit[at].block if at in hit else PADDING_BLOCK for at in range(count)] for hit in hits
        ]
        sequence.num_computed = count * self._size
        if self._options.enable_partial_reuse and not sequence.scores_prompt:
            self._reuse_part(sequence)
        self._seat(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Let `child` share all blocks of `parent`. It is seated by `replace`."""
        child.blocks, child.num_computed = [blocks[:] for blocks in parent.blocks], parent.num_computed
        for pool, blocks in zip(self.pools, child.blocks, strict=True):
            for block in filter(None, blocks):
                pool.holders[block] += 1

    def replace(self, parents: list[Sequence], children: list[Sequence]) -> None:
        for parent in parents:
            self.release(parent, publish=False)
        for child in children:
            self._seat(child)

    def extend(self, sequence: Sequence, length: int) -> None:
        """Hold blocks to write the tokens from `num_computed` up to `length`, and free those out of sight."""
        start, seat = sequence.num_computed, sequence.seat
        for group, (pool, blocks) in enumerate(zip(self.pools, sequence.blocks, strict=True)):
            for at in reversed(self.windows[group].hidden_blocks(start, self._size)):
                if blocks[at] == PADDING_BLOCK:
                    break
                self._publish(sequence, group, at)
                pool.release(blocks[at])
                blocks[at] = self.tables[group, seat, at] = PADDING_BLOCK
            if (
                start % self._size and pool.holders[shared := blocks[-1]] > 1
            ):  # Beams write to their own copy.
                blocks[-1] = self.tables[group, seat, len(blocks) - 1] = pool.copy(shared)
                pool.release(shared)
            for at in range(len(blocks), self._limits.blocks_for(length)):
                blocks.append(pool.allocate())
                self.tables[group, seat, at] = blocks[at]

    def publish(self, sequence: Sequence, start: int, *, written: bool = False) -> None:
        """Offer the full blocks from token `start` on for reuse.

        They may be shared in the very step that fills them, since a layer caches before it attends. They can
        be copied only once they are `written`.
        """
        for at in range(start // self._size, sequence.num_cached // self._size):
            for group in range(len(self.pools)):
                self._publish(sequence, group, at, written=written)

    def release(self, sequence: Sequence, *, publish: bool = True) -> None:
        if publish:
            self.publish(sequence, 0, written=True)
        for group, (pool, blocks) in enumerate(zip(self.pools, sequence.blocks, strict=True)):
            last, rest = divmod(sequence.num_cached, self._size)
            if publish and rest and self._options.enable_partial_reuse and pool.holders[blocks[last]] == 1:
                self._publish(sequence, group, last)
            for block in filter(None, reversed(blocks)):  # A prefix outlives what follows it.
                pool.release(block)
        self.free_seats.append(sequence.seat)
        sequence.seat, sequence.blocks, sequence.num_computed = -1, [], 0

    def end_step(self) -> list[Transfer]:
        """The copies that must run before the step just scheduled."""
        self._step += 1
        transfers = [transfer for pool in self.pools for transfer in pool.transfers]
        for pool in self.pools:
            pool.transfers.clear()
        return transfers

    def _needs(self, sequence: Sequence, length: int, reached: int) -> list[int]:
        """The most blocks of each group that a sequence whose tables have `reached` entries will yet take."""
        limits, known = self._limits, len(sequence.tokens)
        total = limits.blocks_for(length)
        ahead, forks, forked_ahead = (
            max(total - reached, 0),
            sequence.num_seats - 1,
            total - known // self._size,
        )
        if sequence.search and reached and not forks:
            ahead += 1  # It may have to copy its last block.
        chunk = min(max(known - sequence.num_computed, sequence.max_stride), limits.max_num_tokens)
        return [
            min(ahead, window.most_blocks(length, chunk, limits) + 1)
            + (forks and forks * min(forked_ahead + 1, window.most_blocks(length, 1, limits) + 1))
            for window in self.windows
        ]

    def _seat(self, sequence: Sequence) -> None:
        sequence.seat = self.free_seats.pop()
        self.tables[:, sequence.seat, : len(sequence.blocks[0])] = sequence.blocks

    def _cached_prefix(self, sequence: Sequence, reuse: bool) -> tuple[int, list[dict[int, Entry]]]:
        """The most whole blocks that need no computing, and for each group those of them still in sight."""
        found: list[list[Entry | None]] = [[] for _ in self.pools]
        # The last token is always computed, for its logits.
        for at in range(
            (len(sequence.tokens) - 1) // self._size if reuse and sequence.root is not None else 0
        ):
            entries = [pool.index.entries.get(sequence.key(at + 1, self._size)) for pool in self.pools]
            if any(
                entry is None and not window.size for entry, window in zip(entries, self.windows, strict=True)
            ):
                break
            for row, entry in zip(found, entries, strict=True):
                row.append(entry)
        for count in range(len(found[0]), 0, -1):
            hits = []
            for window, row in zip(self.windows, found, strict=True):
                hidden = window.hidden_blocks(count * self._size, self._size)
                needed = [*range(hidden.start), *range(hidden.stop, count)] if hidden else range(count)
                hits.append({at: entry for at in needed if (entry := row[at])})
                if len(hits[-1]) < len(needed):
                    break
            else:
                return count, hits
        return 0, [{} for _ in self.pools]

    def _reuse_part(self, sequence: Sequence) -> None:
        """Start the next block from a cached one that begins with the same tokens."""
        start, copy = sequence.num_computed, self._options.copy_on_partial_reuse
        tokens = sequence.tokens[start : min(start + self._size, len(sequence.tokens)) - 1]
        if not tokens or sequence.root is None:
            return
        parent = sequence.key(start // self._size, self._size)
        for length, key in sorted(self.pools[0].index.alike(parent, tokens), reverse=True):
            usable = [
                entry
                for pool in self.pools
                if (entry := pool.index.entries.get(key)) and entry.step < self._step and not entry.on_host
                if copy or not pool.is_held(entry)
            ]
            if len(usable) == len(self.pools):
                for pool, blocks, entry in zip(self.pools, sequence.blocks, usable, strict=True):
                    blocks.append(pool.copy(entry.block) if copy else pool.take_over(entry))
                sequence.num_computed += length
                return

    def _publish(self, sequence: Sequence, group: int, at: int, *, written: bool = True) -> None:
        block, size = sequence.blocks[group][at], self._size
        if block != PADDING_BLOCK and sequence.root is not None:
            parent, tokens = (
                sequence.key(at, size),
                sequence.tokens[at * size : min(at * size + size, sequence.num_cached)],
            )
            key = sequence.key(at + 1, size) if len(tokens) == size else sequence.digest(parent, tokens)
            step = self._step - 1 if written else self._step
            self.pools[group].publish(Entry(key, parent, tokens, sequence.params.cache_priority, step, block))
