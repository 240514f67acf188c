"""Lookahead decoding (Fu et al. 2024, arXiv:2402.02057). Its drafts branch, and the host makes them."""

import random
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from llmctl.recipes.speculative_options import SpeculativeConfig
from llmctl.runtime.scheduler.drafting import Draft


class Lookahead:
    """Guesses for one sequence.

    A window of future positions is refined by one Jacobi iteration a step. Each column's history is an
    n-gram, which goes into a pool; the pool's n-grams that start with the last token are verified.
    """

    def __init__(self, options: SpeculativeConfig) -> None:
        self._width, self._size = options.max_window_size, options.max_ngram_size
        self._kept = options.max_verification_set_size
        self.max_accepted = self._size - 1
        self.max_drafted = (self._width + self._kept) * (self._size - 1) - 1
        self.max_rows = self.max_accepted + 1 + self.max_drafted
        """In a step. Its drafts are not cached, so the next step computes the accepted ones again."""
        self._pool: dict[int, OrderedDict[tuple[int, ...], None]] = defaultdict(OrderedDict)
        self._columns: list[list[int]] = []
        self._tips: list[int] = []

    @classmethod
    def of(cls, options: SpeculativeConfig | None) -> "Lookahead | None":
        return cls(options) if options and options.decoding_type == "Lookahead" else None

    def draft(self, tokens: "array[int]") -> Draft:
        if not self._columns:
            rng = random.Random(0)
            self._columns = [rng.choices(tokens, k=self._size - 1) for _ in range(self._width)]
            for start in range(len(tokens) - self._size + 1):
                self._remember(tokens[start : start + self._size])
        self._columns[0][0] = tokens[-1]
        draft, self._tips = Draft(), []
        draft.grow([column[0] for column in self._columns[1:]])
        for fork, column in enumerate(self._columns):
            branch = draft.grow(column[1:], fork)
            self._tips.append(branch[-1] if branch else fork - 1)
        draft.candidates = [draft.grow(guess) for guess in self._pool.get(tokens[-1], ())]
        return draft

    def learn(self, first: int, draws: Sequence[int]) -> None:
        """See what was drawn before the last draft, and after each of its tokens."""
        for column, tip in zip(self._columns, self._tips, strict=True):
            column.append(draws[tip] if tip >= 0 else first)
            self._remember(column)
            del column[0]

    def _remember(self, ngram: Sequence[int]) -> None:
        guesses, guess = self._pool[ngram[0]], tuple(ngram[1:])
        guesses[guess] = None
        guesses.move_to_end(guess)
        if len(guesses) > self._kept:
            guesses.popitem(last=False)
