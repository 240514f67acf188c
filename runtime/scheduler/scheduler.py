"""Decides what each step computes. It handles ids and counts, never tensors."""

from collections import deque

import numpy as np

from llmctl.runtime.executor.penalties import logit_edits
from llmctl.runtime.executor.sampler import SETTINGS, settings_for
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import AdapterPages
from llmctl.runtime.scheduler.block_manager import BlockManager
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.policies import CAPACITY_POLICIES, CHUNKING_POLICIES, BatchTuner
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step

Chunk = tuple[Sequence, int, Draft | None]


class Scheduler:
    """Closes the gap between each sequence's known and computed tokens, under one token budget.

    Decodes go first, then the prompts under way, then new ones in order of arrival. A step's cost
    depends on the batch alone: only the head of the queue is looked at.
    """

    def __init__(self, setup: Setup, plan: MemoryPlan) -> None:
        options, policies = setup.options, setup.options.scheduler_config
        self._limits, self._vocab_size = setup.limits, setup.checkpoint.config.vocab_size
        self._chunked = options.enable_chunked_prefill
        self._capacity = CAPACITY_POLICIES[policies.capacity_scheduler_policy]
        self._chunking = CHUNKING_POLICIES[
            policies.context_chunking_policy if self._chunked else "FIRST_COME_FIRST_SERVED"
        ]
        self._settings = np.zeros(setup.limits.max_batch_size, SETTINGS)
        self._promised: list[int] | None = None
        self._seats_taken = 0
        self.tuner = BatchTuner(policies.dynamic_batch_config, setup.limits, plan.cache_tokens)
        self.blocks = BlockManager(setup.limits, plan, options.kv_cache_config, self._capacity.horizon)
        self.adapters = AdapterPages(options, plan.adapters.num_pages)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.num_steps = self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.tuner.observe(len(sequence.tokens), sequence.max_len)

    def remove(self, sequence: Sequence) -> None:
        """Free a sequence's blocks. A finished one that still waits is dropped when its turn comes."""
        if sequence in self.running:
            self._leave(sequence)
            self.blocks.release(sequence)

    def branch(self, parents: list[Sequence], children: list[tuple[Sequence, Sequence]]) -> None:
        """Replace beams by their continuations, each given with its parent."""
        for parent, child in children:
            self.blocks.fork(parent, child)
            self._join(child)
        self.blocks.replace(parents, [child for _, child in children])
        for parent in parents:
            self._leave(parent)

    def schedule(self) -> tuple[Step, list[Sequence]] | None:
        """The next step and its sequences. It counts as computed from here on."""
        self._promised = None
        if self._capacity.preempts:
            self._preempt()
        may_admit = not (self._capacity.in_waves and self.running)
        sequences, token_ids, others = self._decodes()
        counts, drafts, scored = [1] * len(sequences), {}, []
        chunks = self._chunks(others, len(sequences), may_admit)
        for sequence, count, draft in sorted(chunks, key=lambda chunk: chunk[1] > 1):
            row, end = len(sequences), sequence.num_computed
            token_ids += sequence.tokens[end - count : end]
            if draft:
                drafts[row] = draft
            if sequence.scores_prompt:
                scored.append(row)
            if end == len(sequence.tokens):  # Before that, its draw is no output.
                sequence.pending, sequence.drawn_in, sequence.decoding = row, self.num_steps, True
            sequences.append(sequence)
            counts.append(count)
        if not sequences:
            return None
        self.num_steps += 1
        seats = np.array([sequence.seat for sequence in sequences])
        starts = np.array([sequence.num_computed for sequence in sequences]) - counts
        step = Step(
            self.blocks.tables, self._settings, seats, starts, np.array(counts), token_ids, drafts, scored
        )
        step.transfers, step.edits = self.blocks.end_step(), logit_edits(sequences, self._vocab_size)
        if self.adapters.in_use:
            step.adapters = self.adapters.describe([sequence.adapter for sequence in sequences])
        step.reads_logits = bool(scored) or any(sequence.search for sequence in sequences)
        return step, sequences

    def _join(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        self._seats_taken += sequence.num_seats
        if sequence.adapter:
            self.adapters.acquire(sequence.adapter)

    def _leave(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._seats_taken -= sequence.num_seats
        if sequence.adapter:
            self.adapters.release(sequence.adapter)

    def _preempt(self) -> None:
        """Send the latest arrivals back to the queue, until the others have room for their next token."""
        for victim in reversed(list(self.running)):
            if len(self.running) == 1 or self.blocks.can_keep(self.blocks.promised(self.running)):
                return
            if not victim.search:
                self.remove(victim)
                victim.decoding = False
                self.waiting.appendleft(victim)
                self.num_preemptions += 1

    def _decodes(self) -> tuple[list[Sequence], list[int], list[Sequence]]:
        """Schedule the sequences that just need a token. Returns them, their tokens, and the others."""
        sequences: list[Sequence] = []
        token_ids, others = [], []
        block_size, number = self._limits.tokens_per_block, self.num_steps
        for sequence in self.running:
            position = sequence.num_computed
            if not sequence.decoding or sequence.drafter:
                others.append(sequence)
            elif position + 1 < sequence.max_len:  # Otherwise its last token is already on its way.
                token_ids.append(sequence.tokens[position] if sequence.pending < 0 else -1 - sequence.pending)
                if position % block_size == 0 or sequence.search:
                    self.blocks.extend(sequence, position + 1)
                sequence.num_computed, sequence.pending, sequence.drawn_in = (
                    position + 1,
                    len(sequences),
                    number,
                )
                sequences.append(sequence)
        return sequences, token_ids, others

    def _chunks(self, sequences: list[Sequence], spent: int, may_admit: bool) -> list[Chunk]:
        """Spend the rest of the budget: on speculating sequences, then on prompts."""
        limit = self.tuner.max_num_tokens if self._chunked else self._limits.max_num_tokens
        budget, logit_rows = limit - spent, self._limits.max_scored_rows
        if may_admit and (self._capacity.in_waves or self._chunking.together):
            sequences += iter(self._admit, None)
        queue = deque(sorted(sequences, key=lambda s: (not s.decoding, self._chunking.together and s.gap)))
        chunks: list[Chunk] = []
        while (
            budget > 0
            and logit_rows
            and (sequence := queue.popleft() if queue else may_admit and self._admit())
        ):
            count = min(
                sequence.gap, budget if sequence.decoding else self._chunking.share(budget, len(queue))
            )
            if count < sequence.gap <= limit and not (self._chunked or sequence.decoding):
                break
            if sequence.scores_prompt:
                count = min(count, logit_rows)
                logit_rows -= count
            draft = self._draft(sequence, budget - count, logit_rows) if count == sequence.gap else None
            drafted = len(draft.tokens) if draft else 0
            budget, logit_rows = budget - count - drafted, logit_rows - drafted
            self._advance(sequence, count)
            chunks.append((sequence, count, draft))
        return chunks

    def _advance(self, sequence: Sequence, count: int) -> None:
        before = self.blocks.promised([sequence]) if self._promised else []
        self.blocks.extend(sequence, sequence.num_computed + count)
        sequence.num_computed += count
        self.blocks.publish(sequence, sequence.num_computed - count)
        if self._promised:  # The blocks that it took are no longer owed.
            after = self.blocks.promised([sequence])
            self._promised = [
                total - a + b for total, a, b in zip(self._promised, before, after, strict=True)
            ]

    def _draft(self, sequence: Sequence, budget: int, logit_rows: int) -> Draft | None:
        """Guesses pay only while the batch is small enough that extra rows are nearly free."""
        drafter = sequence.drafter
        if (
            not drafter
            or not sequence.decoding
            or len(sequence.output.token_ids) < sequence.params.min_tokens
        ):
            return None
        crowded = len(self.running) * drafter.max_rows > self._limits.max_scored_rows
        at_the_end = len(sequence.tokens) + drafter.max_rows > self._limits.max_seq_len
        if crowded or at_the_end or drafter.max_drafted > min(budget, logit_rows):
            return None
        return drafter.draft(sequence.tokens)

    def _admit(self) -> Sequence | None:
        while self.waiting and self.waiting[0].output.finish_reason:
            self.waiting.popleft()
        if not self.waiting:
            return None
        sequence = self.waiting[0]
        seats = self.tuner.max_batch_size if self.running else self._limits.max_batch_size
        if sequence.pending >= 0 or self._seats_taken + sequence.num_seats > seats:
            return None
        if sequence.leader in self.running and not sequence.leader.decoding and sequence.leader.gap:
            return None
        if sequence.adapter and not self.adapters.has_room(sequence.adapter):
            return None
        promised = self._promised = self._promised or self.blocks.promised(self.running)
        # Behind a window, a cached prefix can take more room than computing it does.
        if not self.blocks.admit(sequence, promised) and (
            self.running or not self.blocks.admit(sequence, promised, reuse=False)
        ):
            return None
        self._join(self.waiting.popleft())
        self._settings[sequence.seat] = settings_for(sequence.params, sequence.seed, self._vocab_size)
        if not sequence.leader and sequence.drawn_in < 0:
            sequence.request.cached_tokens = sequence.num_computed
        return sequence
