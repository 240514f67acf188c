"""Compiles grammars beside the step loop, and remembers the latest."""

import os
import queue
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLTokenizer

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.bounded_strings import Grammar, TokenLengths
from llmctl.runtime.text.grammar_trial import Trial, Vocabulary, explain, start_matcher
from llmctl.runtime.text.tokenizer import Tokenizer

NUM_TRIALS = 4 if (os.cpu_count() or 1) >= 8 else 2
"""So that one slow grammar holds up no other, and a burst of new ones is tried as fast as its prompts run.
Each one's process starts only when the others are busy."""
NUM_THREADS = 6
"""Some grammars are compiled while others are tried."""
NUM_KEPT = 128


class Compiler:
    """The executor's thread calls it. The work is done on others, and without the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._vocabulary = Vocabulary(tokenizer.to_json(), max(vocab_size, tokenizer.size), sorted(eos_ids))
        self._loaded: tuple[LLTokenizer, TokenLengths] | None = None
        self._loading, self._closed = threading.Lock(), False
        self._pool = ThreadPoolExecutor(NUM_THREADS, "llmctl-grammar")
        self._trials = [Trial(self._vocabulary) for _ in range(NUM_TRIALS)]
        self._idle = queue.LifoQueue[Trial]()
        for trial in self._trials:
            self._idle.put(trial)
        self._kept: OrderedDict[str, Future[Grammar | str]] = OrderedDict()
        self.mask_bits = self._vocabulary.size

    def compile(self, grammar: str) -> "Future[Grammar | str]":
        """The grammar, or why it is refused."""
        future = self._kept.pop(grammar, None)
        if not future or future.cancelled() or (future.done() and future.exception()):
            future = self._pool.submit(self._compile, grammar)
        self._kept[grammar] = future
        if len(self._kept) > NUM_KEPT:
            self._kept.popitem(last=False)
        return future

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        for trial in self._trials:
            trial.interrupt()
        self._pool.shutdown()
        for trial in self._trials:
            trial.close()

    def _compile(self, grammar: str) -> Grammar | str:
        (tokenizer, lengths), trial = self.load(), self._idle.get()
        try:
            grammar, error = ("", "the engine has been shut down") if self._closed else trial.judge(grammar)
        finally:
            self._idle.put(trial)
        if error:
            return error
        matcher = start_matcher(tokenizer, grammar)
        return explain(matcher.get_error()) or Grammar(matcher, lengths.shortcut(grammar))

    def load(self) -> tuple[LLTokenizer, TokenLengths]:
        """The vocabulary's indexes. llguidance keeps the GIL while it builds its own, once."""
        with self._loading:
            try:
                if not self._loaded:
                    self._loaded = (whole := self._vocabulary.load()), TokenLengths(whole)
            except ValueError as error:
                raise InputError(f"llguidance can't read this model's tokenizer: {error!s:.200}") from error
            return self._loaded
