"""Gives sequences their slots and their blocks in every group of layers, reusing those of a known prefix."""

from collections.abc import Callable, Iterable

import numpy as np

from llmctl.recipes.runtime_options import KvCacheConfig
from llmctl.runtime.checkpoint.cache_specs import PagedKV, RecurrentState
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.group_manager import GroupManager, Hit
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.paged_manager import PagedManager
from llmctl.runtime.scheduler.prefix_index import Entry, EventLog
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.state_manager import StateManager

MANAGERS: dict[type, type[GroupManager]] = {PagedKV: PagedManager, RecurrentState: StateManager}


class CacheManager:
    """`horizon` gives the length up to which blocks are reserved for a running sequence."""

    def __init__(
        self, limits: Limits, plan: MemoryPlan, options: KvCacheConfig, horizon: Callable[[Sequence], int]
    ) -> None:
        self.events = EventLog(options.event_buffer_max_size)
        shape = len(plan.groups), limits.max_batch_size, limits.blocks_for(limits.max_seq_len)
        self.tables = np.zeros(shape, np.int32)
        self.groups = [
            MANAGERS[type(group.spec)](number, group, self.tables[number], limits, options, self.events)
            for number, group in enumerate(plan.groups)
        ]
        self.pools = [group.pool for group in self.groups]
        self._free_slots = list(reversed(range(limits.max_batch_size)))
        self._has_states = any(isinstance(group, StateManager) for group in self.groups)
        self._partial = options.enable_partial_reuse and not self._has_states
        self._copy_partial, self._size, self._horizon = (
            options.copy_on_partial_reuse,
            limits.tokens_per_block,
            horizon,
        )
        self._step = 0

    def can_ever_fit(self, sequence: Sequence) -> bool:
        return all(group.needs(sequence, sequence.max_len) <= group.pool.capacity for group in self.groups)

    def reserved(self, sequences: Iterable[Sequence]) -> list[int]:
        """The free blocks of each group that these running sequences may still take."""
        horizons = [(sequence, self._horizon(sequence)) for sequence in sequences]
        return [sum(group.needs(*each) for each in horizons) for group in self.groups]

    def has_free(self, counts: list[int]) -> bool:
        return all(count <= pool.num_free for count, pool in zip(counts, self.pools, strict=True))

    def admit(self, sequence: Sequence, reserved: list[int], *, reuse: bool = True) -> bool:
        """Give a sequence a slot if it fits beside `reserved`, to which its needs are then added."""
        found = self._find_prefix(sequence, reuse)
        count, hits = self._longest_hit(found)
        length = self._horizon(sequence)
        after = [
            held + group.needs(sequence, length, count)
            for held, group in zip(reserved, self.groups, strict=True)
        ]
        revived = (group.num_revived(hit) for group, hit in zip(self.groups, hits, strict=True))
        if not self.has_free([a + b for a, b in zip(after, revived, strict=True)]):
            return False
        reserved[:] = after
        sequence.blocks = [group.attach(hit, count) for group, hit in zip(self.groups, hits, strict=True)]
        sequence.num_computed = count * self._size
        if self._partial:
            self._reuse_part(sequence)
        if self._has_states and sequence.root is not None:
            # Others may branch off where it leaves the known prompts. A chat goes on from its end.
            last = (sequence.num_reusable or len(sequence.tokens) - 1) // self._size
            sequence.snapshot_at = len(found[0]) * self._size, last * self._size
        self._take_slot(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Let `child` share all blocks of `parent`. It gets its slot from `replace`."""
        child.blocks, child.num_computed = [blocks[:] for blocks in parent.blocks], parent.num_computed
        for pool, blocks in zip(self.pools, child.blocks, strict=True):
            for block in filter(None, blocks):
                pool.holders[block] += 1

    def replace(self, parents: list[Sequence], children: list[Sequence]) -> None:
        for parent in parents:
            self.release(parent, publish=False)
        for child in children:
            self._take_slot(child)

    def extend(self, sequence: Sequence, length: int) -> None:
        """Hold blocks to write the tokens from `num_computed` up to `length`."""
        for group in self.groups:
            group.extend(sequence, length)

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offer for reuse what the step being scheduled computes, from the token `start` on."""
        for group in self.groups:
            group.publish(sequence, start, self._step)

    def release(self, sequence: Sequence, *, publish: bool = True) -> None:
        for group in self.groups:
            if publish:
                group.publish(sequence, 0, self._step - 1)
            if publish and self._partial:
                group.publish_rest(sequence, self._step - 1)
            group.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks, sequence.num_computed = -1, [], 0

    def forget(self) -> None:
        """Make no block findable."""
        for pool in self.pools:
            pool.forget()

    def end_step(self) -> list[Transfer]:
        """The copies that must run before the step just scheduled."""
        self._step += 1
        transfers = [transfer for pool in self.pools for transfer in pool.transfers]
        for pool in self.pools:
            pool.transfers.clear()
        return transfers

    def _take_slot(self, sequence: Sequence) -> None:
        sequence.slot = self._free_slots.pop()
        for table, blocks in zip(self.tables, sequence.blocks, strict=True):
            table[sequence.slot, : len(blocks)] = blocks

    def _find_prefix(self, sequence: Sequence, reuse: bool) -> list[list[Entry | None]]:
        """What each group has of its whole blocks."""
        found: list[list[Entry | None]] = [[] for _ in self.groups]
        for at in range(sequence.num_reusable // self._size if reuse and sequence.root is not None else 0):
            entries = [pool.index.entries.get(sequence.key(at + 1, self._size)) for pool in self.pools]
            if any(
                entry is None and group.needs_every_block
                for entry, group in zip(entries, self.groups, strict=True)
            ):
                break
            for row, entry in zip(found, entries, strict=True):
                row.append(entry)
        return found

    def _longest_hit(self, found: list[list[Entry | None]]) -> tuple[int, list[Hit]]:
        """The most whole blocks that no group needs to compute, and what each group starts from."""
        # States are asked first: they answer at once, and mostly say no.
        order = sorted(self.groups, key=lambda group: not isinstance(group, StateManager))
        for count in range(len(found[0]), 0, -1):
            hits = {}
            for group in order:
                if (hit := group.hit(found[group.number], count)) is None:
                    break
                hits[group.number] = hit
            else:
                return count, [hits[group.number] for group in self.groups]
        return 0, [{} for _ in self.groups]

    def _reuse_part(self, sequence: Sequence) -> None:
        """Start the next block from a cached one that begins with the same tokens, and has been written."""
        start, copy = sequence.num_computed, self._copy_partial
        tokens = sequence.tokens[start : min(start + self._size - 1, sequence.num_reusable)]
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
