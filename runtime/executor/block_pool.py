"""Which cache blocks are in use, free, or kept for their contents."""

from collections import OrderedDict

PADDING_BLOCK = 0
"""Never handed out: the rows that pad a CUDA graph's batch write here."""


class BlockPool:
    """A block that nobody holds stays findable by its key until it is the least recently used and needed."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self.holders = [0] * num_blocks
        self._empty = list(range(num_blocks - 1, PADDING_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self.holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self.holders[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Make a full block findable, unless another with the same contents already is."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def forget(self) -> None:
        """Make no block findable."""
        self._empty += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._key_of.clear()
