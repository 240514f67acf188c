"""Drafts: guesses at a sequence's next tokens, so that one step can confirm several.

A guess is accepted only if it equals the token drawn at its place. A draw depends on nothing but the logits,
the seed and the position, so the output is what it would have been without guessing, greedy or sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field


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


@dataclass(slots=True)
class Verdict:
    """What the device makes of a sequence's draws in one step. The host learns it a step later."""

    num_verified: int
    """The drafts that this step verifies."""
    num_proposed: int
    """Those that are made after it, for the next."""
    lane: int = -1
    """Its row of the device's verdicts."""
    num_accepted: int = 0
    proposed: Sequence[int] = ()


ACCEPTED, GIVEN, DRAWN = 0, 1, 2
"""The columns of a lane: how many drafts were accepted, and the token that they followed. From `DRAWN` on
come the accepted drafts, the token drawn after them, and then the new drafts."""


def lane_width(max_draft_len: int) -> int:
    return DRAWN + 1 + 2 * max_draft_len
