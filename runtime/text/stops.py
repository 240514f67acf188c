"""Finding stop strings in text that arrives a character at a time."""

import bisect
import functools
from collections import defaultdict, deque


class StopStrings:
    """A request's stop strings, indexed so that a character costs about the same however many there are."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings, self._sorted = frozenset(strings), sorted(strings)
        self.first_characters = frozenset(string[0] for string in strings)
        lengths = defaultdict(set)
        for string in strings:
            lengths[string[-1]].add(len(string))
        self._lengths_by_last = {last: sorted(sizes) for last, sizes in lengths.items()}

    def any_starts_with(self, text: str) -> bool:
        index = bisect.bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def longest_ending(self, text: str) -> int:
        """The length of the longest stop string that `text` ends with, or 0."""
        lengths = self._lengths_by_last.get(text[-1:], [])
        fitting = reversed(lengths[: bisect.bisect_right(lengths, len(text))])
        return next((length for length in fitting if text[-length:] in self._strings), 0)


index_stops = functools.lru_cache(maxsize=16)(StopStrings)
"""A request's continuations, and usually a whole batch, share one index."""


class StopScanner:
    """Follows one text, and keeps the longest end of it that a stop string starts with."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._candidate = ""
        self.offsets: deque[int] = deque()
        """For each character of that end, where the output is cut if a stop string starts there."""

    def feed(self, character: str, offset: int) -> tuple[int, str] | None:
        """Take the next character. If it completes a stop string, return that one's start, and the string."""
        self._candidate += character
        self.offsets.append(offset)
        while self._candidate and not self._stops.any_starts_with(self._candidate):
            self._candidate = self._candidate[1:]
            self.offsets.popleft()
        length = self._stops.longest_ending(self._candidate)
        return (self.offsets[-length], self._candidate[-length:]) if length else None
