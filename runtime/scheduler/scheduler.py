"""Decides what each step computes. It handles ids and counts, never tensors."""

from collections import deque

import numpy as np

from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.adapter_pages import AdapterPages
from llmctl.runtime.scheduler.cache_manager import CacheManager
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.policies import CAPACITY_POLICIES, CHUNKING_POLICIES, BatchTuner
from llmctl.runtime.scheduler.sampling import SETTINGS
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.speculation import Speculation
from llmctl.runtime.scheduler.step import Step

Chunk = tuple[Sequence, int, Draft | None]


class Scheduler:
    """Closes the gap between each sequence's known and computed tokens, under one token budget.

    Decodes go first, then the prompts under way, then new ones in order of arrival. A step's cost
    depends on the batch alone: only the head of the queue is looked at.
    """

    def __init__(self, limits: Limits, options: RuntimeConfig, plan: MemoryPlan) -> None:
        policies = options.scheduler_config
        self._limits, self._chunked = limits, options.enable_chunked_prefill
        self._capacity = CAPACITY_POLICIES[policies.capacity_scheduler_policy]
        self._chunking = CHUNKING_POLICIES[
            policies.context_chunking_policy if self._chunked else "FIRST_COME_FIRST_SERVED"
        ]
        self._settings = np.zeros(limits.max_batch_size, SETTINGS)
        self._reserved: list[int] | None = None
        self._slots_taken = 0
        self.tuner = BatchTuner(policies.dynamic_batch_config, limits, plan.cache_tokens)
        self.cache = CacheManager(limits, plan, options.kv_cache_config, self._capacity.horizon)
        self.adapters = AdapterPages(options, plan.adapters.num_pages)
        drafts = options.speculative_config
        self.speculation = Speculation(drafts, limits, plan) if drafts and drafts.on_device else None
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.tuner.observe(len(sequence.tokens), sequence.max_len)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence, and free its blocks. One that still waits is dropped when its turn comes."""
        sequence.finished = True
        if sequence in self.running:
            self._leave(sequence)
            self.cache.release(sequence)

    def branch(self, parents: list[Sequence], children: list[tuple[Sequence, Sequence]]) -> None:
        """Replace beams by their continuations, each given with its parent."""
        for parent, child in children:
            self.cache.fork(parent, child)
        self.cache.replace(parents, [child for _, child in children])
        for _, child in children:
            self._join(child)
        for parent in parents:
            self._leave(parent)

    def schedule(self) -> tuple[Step, list[Sequence]] | None:
        """The next step and its sequences. It counts as computed from here on."""
        self._reserved = None
        if self._capacity.preempts:
            self._preempt()
        may_admit = not (self._capacity.in_waves and self.running)
        sequences, token_ids, others = self._decodes()
        counts, drafts, scored, following = [1] * len(sequences), {}, [], {}
        chunks = self._chunks(others, len(sequences), may_admit)
        for sequence, count, draft in sorted(chunks, key=lambda chunk: chunk[1] > 1):
            row, end = len(sequences), sequence.num_computed
            token_ids += sequence.tokens[end - count : end]
            if draft:
                drafts[row] = draft
            if sequence.scores_prompt and end > sequence.num_scored:
                scored.append(row)
            if end == len(sequence.tokens):  # Before that, its draw is no output.
                sequence.num_in_flight, sequence.draw_row = 1, row
            else:
                following[row] = sequence.tokens[end]
            sequences.append(sequence)
            counts.append(count)
        if not sequences:
            return None
        slots = np.array([sequence.slot for sequence in sequences])
        starts = np.array([sequence.num_computed for sequence in sequences]) - counts
        step = Step(
            self.cache.tables, self._settings, slots, starts, np.array(counts), token_ids, drafts, scored
        )
        step.transfers, step.following = self.cache.end_step(), following
        if self.speculation:
            self.speculation.describe(step, only_decodes=not chunks)
        if self.adapters.in_use:
            step.adapters = self.adapters.describe([sequence.adapter for sequence in sequences])
        return step, sequences

    def awaits(self, step: Step, sequences: list[Sequence]) -> bool:
        """Whether a step's tokens must be read before the next is planned, as Lookahead needs."""
        return step.has_trees or any(each.lookahead and self._may_draft(each) for each in sequences)

    def _join(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        self._slots_taken += sequence.num_slots
        self._settings[sequence.slot] = sequence.sampling.settings(sequence.sampling.seeds[sequence.index])
        if sequence.adapter:
            self.adapters.acquire(sequence.adapter)

    def _leave(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._slots_taken -= sequence.num_slots
        sequence.verdict, sequence.num_fed = None, 0
        if sequence.adapter:
            self.adapters.release(sequence.adapter)

    def _preempt(self) -> None:
        """Send the latest arrivals back to the queue, until the others have room for their next token."""
        for victim in reversed(list(self.running)):
            if len(self.running) == 1 or self.cache.has_free(self.cache.reserved(self.running)):
                return
            if victim.beam_group is None:
                self._leave(victim)
                self.cache.release(victim)
                self.waiting.appendleft(victim)
                self.num_preemptions += 1

    def _decodes(self) -> tuple[list[Sequence], list[int], list[Sequence]]:
        """Schedule the sequences that just need a token. Returns them, their tokens, and the others.

        A token in flight is named by its row. Only the host can say which beams go on, so those sit out the
        step after each of theirs, while the others run.
        """
        sequences: list[Sequence] = []
        token_ids, others, block_size = [], [], self._limits.tokens_per_block
        speculation = self.speculation
        if speculation and not speculation.begin(len(self.running), self._slots_taken):
            speculation = None
        for sequence in self.running:
            position, in_flight = sequence.num_computed, sequence.num_in_flight
            is_beam = sequence.beam_group is not None
            if position < sequence.prefill_len or (
                sequence.lookahead and not in_flight and (sequence.gap > 1 or self._may_draft(sequence))
            ):
                others.append(sequence)
            elif position + 1 < sequence.max_len and not (is_beam and in_flight):
                token_ids.append(-1 - sequence.draw_row if in_flight else sequence.tokens[position])
                ahead = speculation.add(sequence, len(sequences)) if speculation else 0
                if position % block_size == 0 or is_beam or ahead:
                    self.cache.extend(sequence, position + 1 + ahead)
                sequence.num_computed, sequence.num_in_flight = position + 1, in_flight + 1
                sequence.draw_row = len(sequences)
                sequences.append(sequence)
        return sequences, token_ids, others

    def _chunks(self, sequences: list[Sequence], spent: int, may_admit: bool) -> list[Chunk]:
        """Spend the rest of the budget: on sequences with Lookahead, then on prompts."""
        limit = self.tuner.max_num_tokens if self._chunked else self._limits.max_num_tokens
        budget, logit_rows = limit - spent, self._limits.max_scored_rows
        if self.speculation:
            budget, logit_rows = budget - self.speculation.num_rows, logit_rows - self.speculation.num_drafted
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
            for length in sequence.snapshot_at if self._chunked else ():
                if length > sequence.num_computed:
                    count = min(count, length - sequence.num_computed)
            if sequence.scores_prompt and sequence.num_computed < sequence.num_scored:
                count = min(count, sequence.num_scored - sequence.num_computed)  # These need no logits.
            elif sequence.scores_prompt:
                count = min(count, logit_rows)
                logit_rows -= count
            draft = self._draft(sequence, min(budget - count, logit_rows)) if count == sequence.gap else None
            drafted = len(draft.tokens) if draft else 0
            budget, logit_rows = budget - count - drafted, logit_rows - drafted
            self._advance(sequence, count)
            chunks.append((sequence, count, draft))
        return chunks

    def _advance(self, sequence: Sequence, count: int) -> None:
        before = self.cache.reserved([sequence]) if self._reserved else []
        self.cache.extend(sequence, sequence.num_computed + count)
        sequence.num_computed += count
        self.cache.publish(sequence, sequence.num_computed - count)
        if self._reserved:  # The blocks that it took are no longer reserved.
            after = self.cache.reserved([sequence])
            self._reserved = [
                total - a + b for total, a, b in zip(self._reserved, before, after, strict=True)
            ]

    def _may_draft(self, sequence: Sequence) -> bool:
        return sequence.may_look_ahead(len(self.running), self._limits)

    def _draft(self, sequence: Sequence, rows: int) -> Draft | None:
        lookahead = sequence.lookahead
        if lookahead and lookahead.max_drafted <= rows and self._may_draft(sequence):
            return lookahead.draft(sequence.tokens)
        return None

    def _admit(self) -> Sequence | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting:
            return None
        sequence, leader = self.waiting[0], self.waiting[0].leader
        slots = self.tuner.max_batch_size if self.running else self._limits.max_batch_size
        if self.speculation:  # The next step may need a row for each of this step's drafts.
            slots = min(slots, self._limits.max_num_tokens - self.speculation.num_drafted)
        if sequence.num_in_flight or self._slots_taken + sequence.num_slots > slots:
            return None
        if leader and leader in self.running and not leader.decoding:
            return None
        if sequence.adapter and not self.adapters.has_room(sequence.adapter):
            return None
        reserved = self._reserved = self._reserved or self.cache.reserved(self.running)
        # Behind a window, a cached prefix can take more room than computing it does.
        if not self.cache.admit(sequence, reserved) and (
            self.running or not self.cache.admit(sequence, reserved, reuse=False)
        ):
            return None
        if sequence.cached_tokens is None:  # Until now, it has shared its request's one copy of the prompt.
            sequence.cached_tokens, sequence.tokens = sequence.num_computed, sequence.tokens[:]
        sequence.prefill_len = len(sequence.tokens)
        self._join(self.waiting.popleft())
        return sequence
