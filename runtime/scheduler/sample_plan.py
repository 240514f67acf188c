"""What a step's logits need beyond a plain draw. It is worked out while the forward pass runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step

ROWS_AT_ONCE = 256
"""Rows are processed in a float32 copy, whose size this bounds."""

NO_PENALTIES = (1.0, 0.0, 0.0)
IN_PROMPT, MAX_COUNT = -1, 2**15 - 1
"""A token's count says how often the output has it, up to the maximum; or that only the prompt has it."""


class Counts(NamedTuple):
    """All that a slot has seen, for a sequence that has just taken it."""

    slot: int
    token_ids: np.ndarray
    counts: np.ndarray


@dataclass(slots=True)
class MaskedRows:
    """Rows of the logits in which only some tokens may be drawn. A row may come twice."""

    rows: np.ndarray
    masks: np.ndarray
    """For each, int32 words with a bit for every token, the lowest first. An allowed token's is set."""


@dataclass(slots=True)
class EditedRows:
    """Rows of the logits that are edited, penalized, and only then drawn from."""

    rows: np.ndarray
    places: np.ndarray
    """Indices into these rows, flattened."""
    amounts: np.ndarray
    """What is added at each."""
    slots: np.ndarray
    """Whose token counts each row uses and adds its draw to. A row without penalties has a spare slot."""
    penalties: np.ndarray | None
    """`[rows, 3]`, unless no row has any."""
    counts: list[Counts]
    top: int
    """How many of the likeliest tokens to return for each row."""

    @property
    def only_adds(self) -> bool:
        return self.penalties is None and not self.top


@dataclass(slots=True)
class ScoredRows:
    """Neighbouring rows of the logits that belong to a prompt, and the token that follows each."""

    first: int
    targets: np.ndarray
    top: int


class Feed(NamedTuple):
    """A lane's tokens from a position on, which its drafter has not seen."""

    lane: int
    start: int
    token_ids: np.ndarray


@dataclass(slots=True)
class Proposal:
    """The sequences whose drafts the device accepts after the draws, and for which it makes the next."""

    table: np.ndarray
    """A row for each lane, the longest new drafts first, with the columns below. Then come the rows of its
    draws, and the tokens that those follow: its last known one and its drafts, padded with -1."""
    feeds: list[Feed]

    SLOT, LENGTH, PROPOSED, VERIFIED, ROWS = range(5)

    @classmethod
    def width(cls, max_draft_len: int) -> int:
        return cls.ROWS + 2 * (1 + max_draft_len)


@dataclass(slots=True)
class SamplePlan:
    edited: list[EditedRows] = field(default_factory=list)
    scored: list[ScoredRows] = field(default_factory=list)
    masked: MaskedRows | None = None
    proposal: Proposal | None = None


def plan_edits(step: Step, sequences: list[Sequence], vocab_size: int) -> list[EditedRows]:
    """The step before must have been read, so that these sequences know all their tokens."""
    rows = [
        (row, sequence)
        for row, sequence in enumerate(sequences)
        if sequence.rules and sequence.num_in_flight and not sequence.finished
        if sequence.rules.apply_after(len(sequence.tokens))
    ]
    drafts = step.draft_rows()
    rows += [(draw, sequence) for row, sequence in rows for draw in drafts.get(row, ())]
    return [
        _edited(rows[start : start + ROWS_AT_ONCE], vocab_size, spare_slot=len(step.settings))
        for start in range(0, len(rows), ROWS_AT_ONCE)
    ]


def plan_scores(step: Step, sequences: list[Sequence]) -> list[tuple[Sequence, ScoredRows]]:
    """The prompt tokens that this step scores, which count as scored from here on."""
    plans, first = [], step.num_draws
    for row in step.scored:
        sequence, start, count = sequences[row], int(step.starts[row]), int(step.counts[row])
        end = min(start + count, sequence.prompt_len - 1)
        for at in range(sequence.num_scored, end, ROWS_AT_ONCE):  # After a preemption, some are known.
            targets = np.array(sequence.tokens[at + 1 : min(at + ROWS_AT_ONCE, end) + 1], np.int64)
            plans.append((sequence, ScoredRows(first + at - start, targets, sequence.sampling.top_logprobs)))
        sequence.num_scored, first = max(sequence.num_scored, end), first + count
    return plans


def rehearsal(step: Step, vocab_size: int) -> SamplePlan:
    """The plan that runs every kernel of sampling, and takes the most memory that this step's could."""
    count, spare = min(step.num_draws, ROWS_AT_ONCE), len(step.settings)
    # Out of order, the rows take the longer way, through a copy.
    rows, penalties = np.arange(count)[::-1].copy(), np.array([NO_PENALTIES] * count, np.float32)
    first = np.zeros(1, np.int64)
    counts = [Counts(spare, first, np.ones(1, np.int16))]
    edited = EditedRows(rows, first, np.zeros(1, np.float32), np.full(count, spare), penalties, counts, 1)
    targets = np.zeros(min(step.num_logits, ROWS_AT_ONCE), np.int64)
    masks = np.full((step.num_draws, cdiv(vocab_size, 32)), -1, np.int32)
    return SamplePlan([edited], [ScoredRows(0, targets, 1)], MaskedRows(np.arange(step.num_draws), masks))


def rehearsed_proposal(max_draft_len: int) -> Proposal:
    """One draft for the slot 0, after its first token."""
    row = 0, 1, 1, 0, *[0] * (max_draft_len + 2), *[-1] * max_draft_len
    return Proposal(np.array([row], np.int64), [Feed(0, 0, np.zeros(1, np.int32))])


def _edited(rows: list[tuple[int, Sequence]], vocab_size: int, spare_slot: int) -> EditedRows:
    sequences = [sequence for _, sequence in rows]
    edits = (
        each.rules.edits(
            each.tokens,
            must_end=bool(each.sampling.min_tokens and each.matcher and each.matcher.is_stopped()),
        )
        for each in sequences
        if each.rules
    )
    ids, amounts = zip(*edits, strict=True)
    starts = np.arange(0, len(rows) * vocab_size, vocab_size).repeat(list(map(len, ids)))
    penalties = [each.sampling.penalties for each in sequences]
    return EditedRows(
        np.array([row for row, _ in rows]),
        starts + np.concatenate(ids),
        np.concatenate(amounts),
        np.array([each.slot if each.sampling.penalties else spare_slot for each in sequences]),
        np.array([each or NO_PENALTIES for each in penalties], np.float32) if any(penalties) else None,
        [_counts(each) for each in sequences if each.sampling.penalties and each.is_at_first_draw],
        min(max(each.num_candidates for each in sequences), vocab_size),
    )


def _counts(sequence: Sequence) -> Counts:
    ids, places = np.unique(np.array(sequence.tokens, np.int64), return_inverse=True)
    uses = np.bincount(places[sequence.prompt_len :], minlength=len(ids)).clip(max=MAX_COUNT)
    return Counts(sequence.slot, ids, np.where(uses, uses, IN_PROMPT).astype(np.int16))
