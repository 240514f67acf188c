"""Decides what each step computes. It handles ids and counts, never tensors."""

from collections import deque

import numpy as np

from llmctl.runtime.executor.block_manager import BlockManager
from llmctl.runtime.executor.sampler import SETTINGS, settings_for
from llmctl.runtime.executor.sequence import Sequence
from llmctl.runtime.executor.step import Step
from llmctl.runtime.limits import Limits


class Scheduler:
    """Closes the gap between each sequence's known and computed tokens, under one token budget.

    Decodes go first, then the prompt under way, then new ones in order of arrival. A step's cost
    depends on the batch alone: only the head of the queue is looked at.
    """

    def __init__(self, limits: Limits, blocks: BlockManager, vocab_size: int, *, chunked: bool) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.blocks = blocks
        self._limits, self._vocab_size, self._chunked = limits, vocab_size, chunked
        self._settings = np.zeros(limits.max_batch_size, SETTINGS)

    def schedule(self) -> tuple[Step, list[Sequence]] | None:
        """The next step and the sequence of each of its draws. It counts as computed from here on."""
        sequences, token_ids, prefilling = self._decodes()
        counts = [1] * len(sequences)
        chunks = self._chunks(prefilling, self._limits.max_num_tokens - len(sequences))
        scored = []
        for sequence, count in sorted(chunks, key=lambda chunk: chunk[1] > 1):
            end = sequence.num_computed
            token_ids += sequence.tokens[end - count : end]
            if sequence.scores_prompt:
                scored.append(len(sequences))
            if end == len(sequence.tokens):  # Before that, its draw is no output.
                sequence.pending = len(sequences)
            sequences.append(sequence)
            counts.append(count)
        if not sequences:
            return None
        seats = np.array([sequence.seat for sequence in sequences])
        starts = np.array([sequence.num_computed for sequence in sequences]) - counts
        step = Step(self.blocks.tables, self._settings, seats, starts, np.array(counts), token_ids, scored)
        return step, sequences

    def remove(self, sequence: Sequence) -> None:
        """Free a finished sequence's blocks. One that still waits is dropped when its turn comes."""
        if sequence in self.running:
            del self.running[sequence]
            self.blocks.release(sequence)

    def _decodes(self) -> tuple[list[Sequence], list[int], list[Sequence]]:
        """Schedule each sequence that is past its prompt. Returns them, their tokens, and the others."""
        sequences: list[Sequence] = []
        token_ids, prefilling = [], []
        block_size = self._limits.tokens_per_block
        for sequence in self.running:
            position = sequence.num_computed
            if sequence.pending < 0 and not sequence.output.token_ids:
                prefilling.append(sequence)
            elif position + 1 < sequence.max_len:  # Otherwise its last token is already on its way.
                token_ids.append(sequence.tokens[position] if sequence.pending < 0 else -1 - sequence.pending)
                if position % block_size == 0:
                    self.blocks.extend(sequence, position + 1)
                sequence.num_computed, sequence.pending = position + 1, len(sequences)
                sequences.append(sequence)
        return sequences, token_ids, prefilling

    def _chunks(self, prefilling: list[Sequence], budget: int) -> list[tuple[Sequence, int]]:
        """Spend the rest of the budget on prompts. Returns them, with how many tokens each gets."""
        chunks, scoring_budget = [], self._limits.max_scored_rows
        while budget and scoring_budget:
            sequence = prefilling.pop(0) if prefilling else self._admit(budget)
            if sequence is None:
                break
            start = sequence.num_computed
            count = min(len(sequence.tokens) - start, budget)
            if sequence.scores_prompt:
                count = min(count, scoring_budget)
                scoring_budget -= count
            budget -= count
            self.blocks.extend(sequence, start + count)
            sequence.num_computed += count
            self.blocks.publish(sequence, start)
            chunks.append((sequence, count))
        return chunks

    def _admit(self, budget: int) -> Sequence | None:
        while self.waiting and self.waiting[0].output.finish_reason:
            self.waiting.popleft()
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        if not (self._chunked or len(sequence.tokens) <= budget) or not self.blocks.admit(sequence):
            return None
        self.running[self.waiting.popleft()] = None
        self._settings[sequence.seat] = settings_for(sequence.params, sequence.seed, self._vocab_size)
        if sequence.output.index == 0:
            sequence.request.cached_tokens = sequence.num_computed
        return sequence
