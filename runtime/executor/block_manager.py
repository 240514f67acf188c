"""Gives sequences their cache blocks, reusing those of a known prefix."""

from hashlib import blake2b

import numpy as np

from llmctl.runtime.executor.block_pool import BlockPool
from llmctl.runtime.executor.sequence import Sequence
from llmctl.runtime.limits import Limits


class BlockManager:
    """Admits a sequence only if it can reach its full length, so that none is ever evicted."""

    def __init__(self, limits: Limits, num_blocks: int, *, reuse: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.tables = np.zeros((limits.max_batch_size, limits.blocks_for(limits.max_seq_len)), np.int32)
        """A row of block ids for each seat."""
        self.num_promised = 0
        """Free blocks that running sequences may still need."""
        self._limits, self._reuse = limits, reuse
        self._seats = list(reversed(range(limits.max_batch_size)))

    def admit(self, sequence: Sequence) -> bool:
        if not self._seats:
            return False
        hits = self._cached_prefix(sequence)
        needed = self._limits.blocks_for(sequence.max_len) - len(hits)
        revived = sum(self.pool.holders[block] == 0 for block in hits)  # These stop being free, too.
        if needed + revived > self.pool.num_free - self.num_promised:
            return False
        for block in hits:
            self.pool.share(block)
        self.num_promised += needed
        sequence.seat, sequence.blocks = self._seats.pop(), hits
        sequence.num_computed = len(hits) * self._limits.tokens_per_block
        self.tables[sequence.seat, : len(hits)] = hits
        return True

    def extend(self, sequence: Sequence, length: int) -> None:
        """Hold blocks for the sequence's first `length` tokens, which the step being scheduled completes."""
        for index in range(len(sequence.blocks), self._limits.blocks_for(length)):
            block = self.pool.allocate()
            sequence.blocks.append(block)
            self.tables[sequence.seat, index] = block
            self.num_promised -= 1

    def publish(self, sequence: Sequence, start: int = 0) -> None:
        """Offer the full blocks from token `start` on for reuse, as far as their tokens are known.

        They may be used in the very step that fills them, since a layer caches before it attends.
        """
        size = self._limits.tokens_per_block
        if self._reuse:
            for index in range(start // size, min(sequence.num_computed, len(sequence.tokens)) // size):
                self.pool.publish(sequence.blocks[index], self._key(sequence, index))

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.num_promised -= self._limits.blocks_for(sequence.max_len) - len(sequence.blocks)
        for block in reversed(sequence.blocks):  # A prefix outlives what follows it.
            self.pool.release(block)
        self._seats.append(sequence.seat)
        sequence.seat, sequence.blocks = -1, []

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        if self._reuse and not sequence.scores_prompt:
            # The last token is always computed, for its logits.
            for index in range((len(sequence.tokens) - 1) // self._limits.tokens_per_block):
                if (block := self.pool.find(self._key(sequence, index))) is None:
                    break
                hits.append(block)
        return hits

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A digest of all tokens up to the end of a block."""
        keys, size = sequence.keys, self._limits.tokens_per_block
        while len(keys) <= index:
            tokens = sequence.tokens[len(keys) * size : (len(keys) + 1) * size]
            keys.append(blake2b((keys[-1] if keys else b"") + tokens.tobytes(), digest_size=16).digest())
        return keys[index]
