"""Speculative decoding: guessing the next tokens, so that one step can confirm several.

A guess is accepted only if it equals the token drawn at its place. A draw depends on nothing but the logits,
the seed and the position, so the output is what it would have been without guessing, greedy or sampled.
"""

import random
from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmctl.recipes.speculative_options import SpeculativeConfig


@dataclass(slots=True)
class Draft:
    """A tree that grows from the last known token: first a trunk, then branches that leave it."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    """How many draft tokens each one follows."""
    forks: list[int] = field(default_factory=list)
    """Each token sees this many tokens of the trunk,"""
    branches: list[int] = field(default_factory=list)
    """and those from this index up to itself."""
    candidates: list[range] = field(default_factory=list)
    """The branches to verify. They start at the last known token."""

    def grow(self, tokens: Sequence[int], fork: int = 0) -> range:
        """Add a branch that follows the trunk's first `fork` tokens. The first one added is the trunk."""
        added = range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.depths += range(fork, fork + len(tokens))
        self.forks += [fork] * len(tokens)
        self.branches += [added.start] * len(tokens)
        return added

    def accepted(self, first: int, draws: Sequence[int]) -> list[int]:
        """The indices of the longest run of right guesses, given the draw before the draft and its own."""
        best: list[int] = []
        for branch in self.candidates:
            run, wanted = [], first
            for index in branch:
                if self.tokens[index] != wanted:
                    break
                run.append(index)
                wanted = draws[index]
            best = max(best, run, key=len)
        return best


class Drafter(ABC):
    """Guesses for one sequence."""

    max_drafted: int
    max_accepted: int

    @property
    def max_rows(self) -> int:
        """Its most rows in a step. Drafts are not cached, so the next step recomputes those accepted."""
        return self.max_accepted + 1 + self.max_drafted

    @abstractmethod
    def draft(self, tokens: "array[int]") -> Draft | None: ...

    def learn(self, first: int, draws: Sequence[int]) -> None:  # noqa: B027
        """See what was drawn before the last draft, and after each of its tokens."""


class NGramDrafter(Drafter):
    """Finds the sequence's last few tokens earlier in it, and guesses that the same tokens follow again."""

    def __init__(self, options: SpeculativeConfig) -> None:
        self.max_drafted = self.max_accepted = options.max_draft_len
        self._longest = options.max_matching_ngram_size

    def draft(self, tokens: "array[int]") -> Draft | None:
        data, width = tokens.tobytes(), tokens.itemsize
        for size in range(min(self._longest, len(tokens) - 1), 0, -1):
            tail = data[-size * width :]
            at = data.rfind(tail, 0, len(data) - width)
            while at > 0 and at % width:  # A match across the bytes of two tokens.
                at = data.rfind(tail, 0, at + len(tail) - 1)
            if at >= 0:
                following, draft = tokens[at // width + size :][: self.max_drafted].tolist(), Draft()
                # A match near the end is a loop: go round it again.
                draft.candidates.append(draft.grow((following * self.max_drafted)[: self.max_drafted]))
                return draft
        return None


class LookaheadDrafter(Drafter):
    """Lookahead decoding (Fu et al. 2024, arXiv:2402.02057).

    A window of future positions is refined by one Jacobi iteration a step. Each column's history is an
    n-gram, which goes into a pool; the pool's n-grams that start with the last token are verified.
    """

    def __init__(self, options: SpeculativeConfig) -> None:
        self._width, self._size = options.max_window_size, options.max_ngram_size
        self._kept = options.max_verification_set_size
        self.max_accepted = self._size - 1
        self.max_drafted = (self._width + self._kept) * (self._size - 1) - 1
        self._pool: dict[int, OrderedDict[tuple[int, ...], None]] = defaultdict(OrderedDict)
        self._columns: list[list[int]] = []
        self._tips: list[int] = []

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


DRAFTERS = {"NGram": NGramDrafter, "Lookahead": LookaheadDrafter}


def make_drafter(options: SpeculativeConfig | None) -> Drafter | None:
    return DRAFTERS[options.decoding_type](options) if options else None
