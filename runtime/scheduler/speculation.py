"""The host's side of drafts that the device makes, verifies and accepts.

A step is planned before the host knows how many drafts the step before has accepted. It is described as if
none were, and the device moves its rows. Before the step is sampled, the host knows too, and `settle`s.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llmctl.recipes.speculative_options import SpeculativeConfig
from llmctl.runtime.checkpoint.cache_specs import RecurrentState
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.draft_length import DraftLength
from llmctl.runtime.scheduler.drafting import ACCEPTED, DRAWN, Draft, Verdict
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import Feed, Proposal
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Chains, Step

FED_TOKENS_AN_OUTPUT = 64
"""A draft model must first read the prompt. That can pay only if, counted once for each sequence of the
batch, the prompt has at most so many tokens for each that is still to be drawn."""


class _Entry(NamedTuple):
    row: int
    sequence: Sequence
    before: Verdict | None
    after: Verdict | None


@dataclass(slots=True)
class Turn:
    """One step's speculation."""

    batch: int = 0
    verified: int = 0
    proposed: int = 0
    """The draft lengths that were chosen for this step and for the next. A sequence's may be shorter."""
    entries: list[_Entry] = field(default_factory=list)
    lanes: list[Verdict] = field(default_factory=list)
    only_decodes: bool = False
    caught_up: bool = False


class Speculation:
    def __init__(self, options: SpeculativeConfig, limits: Limits, plan: MemoryPlan) -> None:
        self._options, self._limits = options, limits
        self._replays = any(isinstance(group.spec, RecurrentState) for group in plan.groups)
        self._length = DraftLength(options.max_draft_len) if options.adapt_draft_len else None
        self._draft_group = plan.draft_group if options.decoding_type == "DraftTarget" else None
        self._fed_blocks: dict[int, bytes] = {}
        """The prefix key of the tokens whose keys and values the draft model has written to a block."""
        self._turn, self._room, self._last_time = Turn(), 0, 0.0
        self.num_drafted = self.num_rows = 0
        """In the step being planned: the drafts, and all the rows beyond each sequence's first."""

    def begin(self, batch: int, slots_taken: int) -> bool:
        """Start to plan a step. False if no sequence speculates in it."""
        limits, replayed = self._limits, self.num_drafted * self._replays
        fit = (limits.max_scored_rows // max(batch, 1) - 1) // (1 + self._replays)
        length = min(self._options.max_draft_len, max(fit, 0)) if batch else 0
        if length and self._length:
            length = self._length.choose(batch, length)
        was_active = any(entry.after for entry in self._turn.entries)
        self._turn = Turn(batch, self._turn.proposed, length)
        self._room = min(limits.max_scored_rows, limits.max_num_tokens - slots_taken - replayed)
        self.num_drafted = self.num_rows = 0
        return bool(length) or was_active

    def add(self, sequence: Sequence, row: int) -> int:
        """Plan a decode that is about to be scheduled. Returns how many more positions it may write."""
        before, position = sequence.verdict, sequence.num_computed
        unsure = before.num_verified if before else 0
        verified = max(0, min(before.num_proposed, self._room - self.num_drafted)) if before else 0
        # Even if every draft is accepted, the next step's rows must lie within `max_len`.
        proposed = max(0, min(self._turn.proposed, sequence.max_len - position - unsure - verified - 2))
        if proposed and not (before and before.num_proposed) and not self._may_start(sequence):
            proposed = 0
        sequence.verdict = after = Verdict(verified, proposed) if verified or proposed else None
        if before or after:
            self._turn.entries.append(_Entry(row, sequence, before, after))
        self.num_drafted += verified
        self.num_rows += verified + unsure * self._replays
        return unsure + verified + proposed

    def describe(self, step: Step, only_decodes: bool) -> None:
        self._turn.only_decodes, chains = only_decodes, []
        for row, _, before, after in self._turn.entries:
            if before:
                chains.append((row, before.lane, before.num_verified))
            if after and after.num_verified:
                draft = step.drafts[row] = Draft()
                draft.candidates.append(draft.grow([0] * after.num_verified))
        step.ahead = 3 * self._options.max_draft_len if self._turn.entries else 0
        if chains:
            rows, lanes, unsure = np.array(chains).T
            step.chains = Chains(rows, lanes, unsure, replays=self._replays)

    def settle(self, step: Step) -> tuple[Turn, Proposal | None]:
        """Once the step before has been read: put its verdicts into this one, and plan the next drafts."""
        turn, longest, draft_rows = self._turn, self._options.max_draft_len, step.draft_rows()
        table, feeds = list[tuple[int, ...]](), []
        turn.entries.sort(key=lambda entry: -entry.after.num_proposed if entry.after else 0)
        for row, sequence, before, after in turn.entries:
            if sequence.finished:
                continue
            drafts = step.drafts[row].tokens if row in step.drafts else []
            if before:
                sequence.num_computed += before.num_accepted
                drafts[:] = before.proposed[: len(drafts)]
            if not after:
                continue
            after.lane, length, unused = len(table), len(sequence.tokens), longest - len(drafts)
            if after.num_proposed:
                if not (before and before.num_proposed):
                    feeds.append(self._feed(sequence, after.lane))
                sequence.num_fed = length
            rows = row, *draft_rows.get(row, ()), *[row] * unused
            own = sequence.slot, length, after.num_proposed, after.num_verified
            table.append((*own, *rows, sequence.tokens[-1], *drafts, *[-1] * unused))
            turn.lanes.append(after)
        turn.caught_up = bool(feeds) and self._draft_group is not None
        return turn, Proposal(np.array(table, np.int64), feeds) if table else None

    def read(self, turn: Turn, lanes: list[list[int]], time: float) -> None:
        """Take in what the device made of a step, which ended at that time."""
        for verdict, lane in zip(turn.lanes, lanes, strict=True):
            verdict.num_accepted, verdict.proposed = lane[ACCEPTED], lane[DRAWN + 1 + lane[ACCEPTED] :]
        seconds, self._last_time = time - self._last_time, time
        if self._length and turn.batch:
            if turn.verified:
                self._length.count(
                    turn.batch, [(each.num_verified, each.num_accepted) for each in turn.lanes]
                )
            if turn.only_decodes:
                self._length.time(turn.batch, turn.verified, turn.proposed, seconds, caught_up=turn.caught_up)

    def _may_start(self, sequence: Sequence) -> bool:
        position = sequence.num_computed
        if not sequence.max_draft_len or position + 2 < sequence.prompt_len + sequence.sampling.min_tokens:
            return False
        if self._draft_group is None:
            return True
        unfed = position - self._num_fed(sequence)
        return unfed * self._turn.batch <= FED_TOKENS_AN_OUTPUT * (sequence.max_len - position)

    def _num_fed(self, sequence: Sequence) -> int:
        """The blocks of a reused prefix may hold the draft model's keys and values already."""
        size, group = self._limits.tokens_per_block, self._draft_group
        if group is not None and not sequence.num_fed:
            for at, block in enumerate(sequence.blocks[group][: (len(sequence.tokens) - 1) // size]):
                if self._fed_blocks.get(block) != sequence.key(at + 1, size):
                    break
                sequence.num_fed += size
        return sequence.num_fed

    def _feed(self, sequence: Sequence, lane: int) -> Feed:
        start, size = self._num_fed(sequence), self._limits.tokens_per_block
        if self._draft_group is not None:
            for at in range(start // size, len(sequence.tokens) // size):
                self._fed_blocks[sequence.blocks[self._draft_group][at]] = sequence.key(at + 1, size)
        tokens = () if self._options.decoding_type == "MTP" else sequence.tokens[start:]
        return Feed(lane, start, np.array(tokens, np.int32))
