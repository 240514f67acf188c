"""Reading text that is still being written.

A parser is a generator that yields when it needs more text. It never learns where one piece ended and the
next began, so every way of splitting a text gives the same result.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Stream:
    def __init__(self) -> None:
        self.text, self.ended = "", False
        self.at = 0
        """How much has been read. A parser may set it back."""

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, *options: str) -> Reading[str]:
        """Read the first of these that comes next, if any does."""
        for option in filter(None, options):
            while True:
                ahead = self.text[self.at : self.at + len(option)]
                if ahead == option:
                    self.at += len(option)
                    return option
                if self.ended or not option.startswith(ahead):
                    break
                yield
        return ""

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]

    def until(self, stops: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Hand on the text before the first stop as it comes, and read that stop. Nothing at the end."""
        whole, begun = _patterns(stops)
        while True:
            match = (whole if self.ended else begun).search(self.text, self.at)
            end = match.start() if match else len(self.text)
            if end > self.at:
                sink(self.text[self.at : end])
            stop = (match and match["stop"]) or ""
            self.at = end + len(stop)
            if stop or self.ended:
                return stop
            yield

    def before(self, *stops: str) -> Reading[tuple[str, str]]:
        """The text up to the first stop, and that stop."""
        pieces: list[str] = []
        stop = yield from self.until(stops, pieces.append)
        return "".join(pieces), stop


@functools.lru_cache(maxsize=256)
def _patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a stop. The other also finds the start of one at the end of the text."""
    whole = f"(?P<stop>{'|'.join(re.escape(stop) for stop in stops if stop) or '(?!)'})"
    starts = [rf"{re.escape(stop[:size])}\Z" for stop in stops for size in range(1, len(stop))]
    return re.compile(whole), re.compile("|".join([*starts, whole]))
