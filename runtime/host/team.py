"""The ranks that run an engine, as one of them sees the rest."""

import threading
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
        """Every rank's value, by rank. All must call it at the same point, with values of one type.

        That type is None, a number, a string, or a dataclass of those.
        """
        return [value]


ALONE = Team()

ranks_ended = threading.Event()
"""Set from when this process's ranks are aborted until it has left their group."""


def require_alive() -> None:
    """For long work with no collective in it, which would go on after the other ranks have ended."""
    if ranks_ended.is_set():
        raise CollectiveError("the other ranks have ended")
