"""The executor's side of guided decoding. Nothing of it is imported or started before the first grammar."""

import contextlib
from collections.abc import Iterator
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.copies import staging_words
from llmctl.runtime.executor.intake import end_tokens
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llmctl.runtime.executor.grammar_compiler import Compiler
    from llmctl.runtime.scheduler.masks import Masker, Masks
    from llmctl.runtime.text.bounded_strings import Grammar

IDLE_SECONDS = 0.002
"""How long an executor with nothing else to do waits for a grammar, before it looks for orders again."""


class Guidance:
    def __init__(self, setup: Setup, tokenizer: Tokenizer | None) -> None:
        self._setup, self._tokenizer = setup, tokenizer
        self._compiler: Compiler | None = None
        self._masker: Masker | None = None
        self.compiling: dict[int, futures.Future[Grammar | str]] = {}
        """By request. Those with the same grammar share one."""

    def prepare(self) -> None:
        """For a server's start: index the vocabulary now, so that the first grammar pauses no step."""
        if self._tokenizer and not self._tokenizer.is_python and end_tokens(self._setup, self._tokenizer):
            with contextlib.suppress(InputError):  # The requests that need it will hear of it.
                self._started().load()

    def start(self, request_id: int, grammar: str) -> None:
        self.compiling[request_id] = self._started().compile(grammar)

    def compiled(self, *, wait: bool) -> Iterator[tuple[int, "Grammar | str"]]:
        """The requests that are done compiling, each with its grammar's start or its error."""
        if wait:
            futures.wait(self.compiling.values(), IDLE_SECONDS, futures.FIRST_COMPLETED)
        done = {future for future in set(self.compiling.values()) if future.done()}
        for request_id in [each for each, future in self.compiling.items() if future in done] if done else ():
            try:
                result = self.compiling.pop(request_id).result()
            except (InputError, OSError) as error:
                result = str(error)
            yield request_id, f"the grammar can't be used: {result}" if isinstance(result, str) else result

    def drop(self, request_id: int) -> None:
        """A request has ended. A grammar that nobody waits for any more is not compiled."""
        if (future := self.compiling.pop(request_id, None)) and future not in self.compiling.values():
            future.cancel()

    def start_masks(self, step: Step, sequences: list[Sequence]) -> "Masks | None":
        return self._masker.start(step, sequences) if self._masker else None

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()
        if self._masker:
            self._masker.close()
        self._compiler = self._masker = None

    def _started(self) -> "Compiler":
        if not self._compiler:
            from llmctl.runtime.executor.grammar_compiler import Compiler
            from llmctl.runtime.scheduler.masks import Masker

            assert self._tokenizer
            eos_ids = end_tokens(self._setup, self._tokenizer)
            self._compiler = Compiler(self._tokenizer, self._setup.checkpoint.config.vocab_size, eos_ids)
            self._masker = Masker(self._compiler.mask_bits, partial(staging_words, device=self._setup.device))
        return self._compiler
