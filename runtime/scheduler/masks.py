"""Where each guided sequence stands in its grammar, and the masks of the tokens that may come next."""

import time
from itertools import takewhile, zip_longest

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance import numpy as bitmasks

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.scheduler.sample_plan import MaskedRows
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.grammar_trial import explain

MAX_MASK_SECONDS = 0.1
"""Of CPU time, for one mask. A whole batch waits for it."""
STEPS_OF_WATCH = 8
"""After a slow step, so many have their masks made and timed one by one."""


class Masker:
    """Makes a step's masks on all cores, in a few calls that release the GIL."""

    def __init__(self, mask_bits: int) -> None:
        self._words, self._pool = cdiv(mask_bits, 32), LLExecutor()
        self._watch = 0

    def plan(self, step: Step, sequences: list[Sequence]) -> tuple[MaskedRows | None, dict[Sequence, str]]:
        """The masks, and the sequences whose grammar has failed. The step before must have been read."""
        guided = [
            (row, sequence)
            for row, sequence in enumerate(sequences)
            if sequence.grammar and sequence.num_in_flight and not sequence.finished
        ]
        if not guided:
            return None, {}
        matchers, rows = self._catch_up([sequence for _, sequence in guided]), [row for row, _ in guided]
        rounds = _guesses(step, guided, matchers, rows) if step.drafts else []
        masks = np.empty((len(rows), self._words), np.int32)
        numbered, started = list(zip(matchers, range(len(matchers)), strict=True)), time.perf_counter()
        if self._watch:
            slow = {index for matcher, index in numbered if _is_slow(matcher, masks, index)}
        else:
            slow = set()
            bitmasks.fill_next_token_bitmask_par(self._pool, numbered, masks)
        for branches in rounds:
            bitmasks.fill_next_token_bitmask_par_with_draft_tokens(self._pool, branches, masks)
        was_slow = time.perf_counter() - started > MAX_MASK_SECONDS
        self._watch = STEPS_OF_WATCH if was_slow else max(self._watch - 1, 0)
        failed = {
            guided[index][1]: explain(matcher.get_error())
            or f"one mask takes more than {MAX_MASK_SECONDS} s, the limit; simplify it"
            for matcher, index in numbered
            if matcher.is_error() or index in slow
        }
        return MaskedRows(np.array(rows), masks), failed

    def _catch_up(self, sequences: list[Sequence]) -> list[LLMatcher]:
        """Their matchers, once these have read all the output so far."""
        matchers, last_tokens = [], []
        for sequence in sequences:
            if not sequence.matcher:
                assert sequence.grammar
                sequence.matcher, sequence.num_matched = sequence.grammar.deep_copy(), sequence.prompt_len
            tokens, matcher = sequence.tokens, sequence.matcher
            if len(tokens) == sequence.num_matched + 1:
                last_tokens.append((matcher, tokens[-1]))
            elif len(tokens) > sequence.num_matched:
                matcher.consume_tokens(tokens[sequence.num_matched :].tolist())
            sequence.num_matched = len(tokens)
            matchers.append(matcher)
        if last_tokens:
            self._pool.consume_token_par(last_tokens)
        return matchers


def _guesses(
    step: Step, guided: list[tuple[int, Sequence]], matchers: list[LLMatcher], rows: list[int]
) -> list[list[tuple[LLMatcher, int, list[int]]]]:
    """The drafts' branches as far as their grammars allow, in rounds that have each matcher only once.

    A branch has a run of masks, whose rows are added to `rows`: its sequence's, then one after each guess.
    A guess that the grammar forbids is never drawn, so the rows after it need none.
    """
    draft_rows, by_sequence = step.draft_rows(), []
    for (row, sequence), matcher in zip(guided, matchers, strict=True):
        branches, stop_ids = [], sequence.sampling.stop_ids
        for branch in step.drafts[row].candidates if row in step.drafts else ():
            tokens = step.drafts[row].tokens[branch.start : branch.stop]
            tokens = list(takewhile(lambda token: token not in stop_ids, tokens))  # noqa: B023
            if count := matcher.validate_tokens(tokens):
                branches.append((matcher, len(rows), tokens[:count]))
                rows += [row, *draft_rows[row][branch.start : branch.start + count]]
        by_sequence.append(branches)
    return [list(filter(None, branches)) for branches in zip_longest(*by_sequence)]


def _is_slow(matcher: LLMatcher, masks: np.ndarray, index: int) -> bool:
    started = time.thread_time()
    bitmasks.fill_next_token_bitmask(matcher, masks, index)
    return time.thread_time() - started > MAX_MASK_SECONDS
