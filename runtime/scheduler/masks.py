"""Where each guided sequence stands in its grammar, and the masks of the tokens that may come next."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile, zip_longest
from queue import SimpleQueue
from typing import NamedTuple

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
ROWS_FOR_A_THREAD = 16
"""Fewer masks are made sooner than a thread takes them over."""

Branch = tuple[LLMatcher, int, list[int]]


class Masks(NamedTuple):
    """A step's masks, which may still be in the making. Their matchers must be left alone until `finish`."""

    finish: Callable[[], tuple[MaskedRows, dict[Sequence, str]]]
    """Returns them, and the sequences whose grammar has failed."""
    is_under_way: bool


class Masker:
    """Makes a step's masks on all cores, in a few calls that release the GIL."""

    def __init__(self, mask_bits: int, allocate: Callable[[tuple[int, int]], np.ndarray]) -> None:
        """`allocate` gives int32 words. Each step's masks overwrite those of the step before."""
        self._allocate, self._masks = allocate, allocate((1, cdiv(mask_bits, 32)))
        self._pool, self._watch = LLExecutor(), 0
        self._thread = ThreadPoolExecutor(1, "llmctl-masks")

    def start(self, step: Step, sequences: list[Sequence]) -> Masks | None:
        """The step before must have been read."""
        guided = [
            (row, sequence)
            for row, sequence in enumerate(sequences)
            if sequence.grammar and sequence.num_in_flight and not sequence.finished
        ]
        if not guided:
            return None
        rows, owners = [row for row, _ in guided], [sequence for _, sequence in guided]
        matchers = self._catch_up(owners)
        rounds = _guesses(step, guided, matchers, rows) if step.drafts else []
        if len(rows) > len(self._masks):
            self._masks = self._allocate((2 * len(rows), self._masks.shape[1]))
        masks = self._masks[: len(rows)]
        asked = [
            (matcher, index)
            for index, (sequence, matcher) in enumerate(zip(owners, matchers, strict=True))
            if not (sequence.shortcut and sequence.shortcut.fill(matcher, sequence.tokens, masks[index]))
        ]
        fill = partial(self._fill, asked, rounds, masks)
        # The rule of `min_tokens` asks a matcher whether it has ended.
        count = len(asked) + len(rows) - len(owners)
        is_aside = count >= ROWS_FOR_A_THREAD and not any(each.sampling.min_tokens for each in owners)
        filled = self._aside(fill) if is_aside else fill()

        def finish() -> tuple[MaskedRows, dict[Sequence, str]]:
            slow = filled.result() if isinstance(filled, Future) else filled
            for _, index in asked:
                if shortcut := owners[index].shortcut:
                    shortcut.learn(masks[index])
            failed = {
                owners[index]: explain(matcher.get_error())
                or f"one mask takes more than {MAX_MASK_SECONDS} s, the limit; simplify it"
                for index, matcher in enumerate(matchers)
                if matcher.is_error() or index in slow
            }
            return MaskedRows(np.array(rows), masks), failed

        return Masks(finish, is_aside)

    def close(self) -> None:
        self._thread.shutdown()

    def _aside(self, fill: Callable[[], set[int]]) -> Future[set[int]]:
        """Returns once the thread has begun, which would otherwise wait for the caller to free the GIL."""
        begun = SimpleQueue[None]()

        def work() -> set[int]:
            begun.put(None)
            return fill()

        future = self._thread.submit(work)
        begun.get()
        return future

    def _fill(
        self, numbered: list[tuple[LLMatcher, int]], rounds: list[list[Branch]], masks: np.ndarray
    ) -> set[int]:
        """Returns the indices of the masks that were too slow."""
        started, slow = time.perf_counter(), set[int]()
        if self._watch:
            slow = {index for matcher, index in numbered if _is_slow(matcher, masks, index)}
        elif numbered:
            bitmasks.fill_next_token_bitmask_par(self._pool, numbered, masks)
        for branches in rounds:
            bitmasks.fill_next_token_bitmask_par_with_draft_tokens(self._pool, branches, masks)
        was_slow = time.perf_counter() - started > MAX_MASK_SECONDS
        self._watch = STEPS_OF_WATCH if was_slow else max(self._watch - 1, 0)
        return slow

    def _catch_up(self, sequences: list[Sequence]) -> list[LLMatcher]:
        """Their matchers, once these have read all the output so far."""
        matchers, last_tokens = [], []
        for sequence in sequences:
            if not sequence.matcher:
                assert sequence.grammar
                start, shortcut = sequence.grammar
                sequence.matcher, sequence.num_matched = start.deep_copy(), sequence.prompt_len
                sequence.shortcut = shortcut and shortcut.copy(sequence.prompt_len)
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
) -> list[list[Branch]]:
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
