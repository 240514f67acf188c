"""Compiles grammars beside the step loop, and remembers the latest."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.grammar_trial import Trial, Vocabulary, explain, start_matcher
from llmctl.runtime.text.tokenizer import Tokenizer

NUM_WORKERS = 2
"""So that one slow grammar holds up no other."""
NUM_KEPT = 128


class Compiler:
    """The executor's thread calls it. The work is done on others, and without the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._vocabulary = Vocabulary(tokenizer.to_json(), max(vocab_size, tokenizer.size), sorted(eos_ids))
        self._loaded: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._pool = ThreadPoolExecutor(NUM_WORKERS, "llmctl-grammar")
        self._trials = [Trial(self._vocabulary) for _ in range(NUM_WORKERS)]
        self._idle = queue.LifoQueue[Trial]()
        for trial in self._trials:
            self._idle.put(trial)
        self._kept: OrderedDict[str, Future[LLMatcher | str]] = OrderedDict()
        self.mask_bits = self._vocabulary.size

    def compile(self, grammar: str) -> "Future[LLMatcher | str]":
        """The matcher at the grammar's start, which is there to be copied; or why the grammar is refused."""
        future = self._kept.pop(grammar, None)
        if not future or future.cancelled() or (future.done() and future.exception()):
            future = self._pool.submit(self._compile, grammar)
        self._kept[grammar] = future
        if len(self._kept) > NUM_KEPT:
            self._kept.popitem(last=False)
        return future

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for trial in self._trials:
            trial.interrupt()
        self._pool.shutdown()
        for trial in self._trials:
            trial.close()

    def _compile(self, grammar: str) -> LLMatcher | str:
        tokenizer, trial = self.load(), self._idle.get()
        try:
            grammar, error = trial.judge(grammar)
        finally:
            self._idle.put(trial)
        if error:
            return error
        matcher = start_matcher(tokenizer, grammar)
        return explain(matcher.get_error()) or matcher

    def load(self) -> LLTokenizer:
        """The vocabulary's trie. llguidance keeps the GIL while it builds this, once."""
        with self._loading:
            try:
                self._loaded = self._loaded or self._vocabulary.load()
            except ValueError as error:
                raise InputError(f"llguidance can't read this model's tokenizer: {error!s:.200}") from error
            return self._loaded
