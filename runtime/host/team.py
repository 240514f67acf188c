"""The ranks that run an engine, as one of them sees the rest."""

from typing import TypeVar

from llmctl.recipes.errors import LlmctlError

T = TypeVar("T")


class CollectiveError(LlmctlError):
    """An exchange of tensors failed. The cause is nearly always on another rank."""


class Team:
    """By itself, a process that runs the whole model alone."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. All must call it at the same point."""
        return [value]


ALONE = Team()
