"""One group's blocks: in use, free, or kept for their contents on the device or the host."""

from typing import NamedTuple

from llmctl.runtime.scheduler.prefix_index import Entry, EvictionQueue, PrefixIndex

PADDING_BLOCK = 0
"""Never handed out. Padding rows and draft tokens write here, and tables name it for blocks not held."""


class Transfer(NamedTuple):
    """A block copy that must run before the next step."""

    group: int
    source: int
    target: int
    from_host: bool = False
    to_host: bool = False


class BlockPool:
    """A block that nobody holds stays findable until its space is needed, and may then move to the host."""

    def __init__(
        self, group: int, index: PrefixIndex, num_blocks: int, num_host_blocks: int, min_offload_priority: int
    ) -> None:
        self.index, self.capacity = index, num_blocks - 1
        self.holders = [0] * num_blocks
        self.transfers: list[Transfer] = []
        self._group, self._min_offload_priority = group, min_offload_priority
        self._empty = list(range(num_blocks - 1, PADDING_BLOCK, -1))
        self._empty_on_host = list(range(num_host_blocks))
        self._idle, self._idle_on_host = EvictionQueue(), EvictionQueue()
        self._entry_of: dict[int, Entry] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self.holders[block] = 1
        return block

    def copy(self, source: int) -> int:
        block = self.allocate()
        if block != source:  # Else making room evicted the source, whose contents are then already there.
            self.transfers.append(Transfer(self._group, source, block))
        return block

    def is_held(self, entry: Entry) -> bool:
        return not entry.on_host and self.holders[entry.block] > 0

    def hold(self, entries: list[Entry]) -> None:
        """Hold these entries' blocks, bringing them to the device."""
        for entry in entries:  # All leave the eviction queues first, so that none evicts another.
            if not self.is_held(entry):
                (self._idle_on_host if entry.on_host else self._idle).remove(entry)
            if not entry.on_host:
                self.holders[entry.block] += 1
        for entry in entries:
            if entry.on_host:
                block = self.allocate()
                self.transfers.append(Transfer(self._group, entry.block, block, from_host=True))
                self._empty_on_host.append(entry.block)
                self.index.move(entry, block, on_host=False)
                self._entry_of[block] = entry

    def take_over(self, entry: Entry) -> int:
        """Hold an unheld block for writing, which ends its entry."""
        self.hold([entry])
        self.index.remove(self._entry_of.pop(entry.block))
        return entry.block

    def publish(self, entry: Entry) -> None:
        """Make a held block findable, unless it or another with the same contents already is."""
        if known := self._entry_of.get(entry.block):
            known.priority = max(known.priority, entry.priority)
        elif entry.key not in self.index.entries:
            self._entry_of[entry.block] = entry
            self.index.add(entry)

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if entry := self._entry_of.get(block):
                self._idle.add(entry)
            else:
                self._empty.append(block)

    def discard(self, entry: Entry) -> None:
        """Free an entry's block, unless it is in use, on the host or gone already."""
        if self._entry_of.get(entry.block) is entry and not self.is_held(entry):
            self.release(self.take_over(entry))

    def forget(self) -> None:
        """Make no block findable."""
        for entry in list(self.index.entries.values()):
            self.index.remove(entry)
            if not self.is_held(entry):
                (self._empty_on_host if entry.on_host else self._empty).append(entry.block)
        self._idle, self._idle_on_host, self._entry_of = EvictionQueue(), EvictionQueue(), {}

    def _evict(self) -> int:
        entry = self._idle.pop()
        block = entry.block
        del self._entry_of[block]
        if entry.priority >= self._min_offload_priority and (self._empty_on_host or self._idle_on_host):
            if not self._empty_on_host:
                oldest = self._idle_on_host.pop()
                self.index.remove(oldest)
                self._empty_on_host.append(oldest.block)
            self.index.move(entry, self._empty_on_host.pop(), on_host=True)
            self._idle_on_host.add(entry)
            self.transfers.append(Transfer(self._group, block, entry.block, to_host=True))
        else:
            self.index.remove(entry)
        return block
