"""What the KV cache's blocks hold: found by prefix, ranked for eviction, and reported as events."""

from array import array
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

PARTIAL_CANDIDATES = 16
"""How many of the newest blocks that begin alike are compared for a partial match."""


@dataclass(slots=True, eq=False)
class Entry:
    """A block's contents."""

    key: bytes
    """A digest of all tokens up to its end."""
    parent: bytes
    tokens: "array[int]"
    priority: int
    step: int
    """The step by whose end it is written."""
    block: int
    on_host: bool = False


class EvictionQueue:
    """Entries that nobody holds. The lowest priority goes first, and within it the least recently used."""

    def __init__(self) -> None:
        self._ranks: dict[int, OrderedDict[Entry, None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._ranks.values()))

    def add(self, entry: Entry) -> None:
        self._ranks.setdefault(entry.priority, OrderedDict())[entry] = None

    def remove(self, entry: Entry) -> None:
        del self._ranks[entry.priority][entry]
        if not self._ranks[entry.priority]:
            del self._ranks[entry.priority]

    def pop(self) -> Entry:
        entry = next(iter(self._ranks[min(self._ranks)]))
        self.remove(entry)
        return entry


class EventLog:
    """The newest events. A gap in `event_id` shows that older ones were dropped."""

    def __init__(self, size: int) -> None:
        self._events: deque[dict[str, Any]] = deque(maxlen=size)
        self._ids = count()

    def record(self, kind: str, window: int, entry: Entry) -> None:
        if self._events.maxlen:
            event = {
                "event_id": next(self._ids),
                "type": kind,
                "window": window or None,
                "block_hash": entry.key.hex(),
                "parent_hash": entry.parent.hex() or None,
                "token_ids": entry.tokens.tolist(),
                "cache_level": int(entry.on_host),
                "priority": entry.priority,
            }
            self._events.append(event)

    def take(self) -> list[dict[str, Any]]:
        """Safe to call while another thread records."""
        return [self._events.popleft() for _ in range(len(self._events))]


class PrefixIndex:
    def __init__(self, events: EventLog, window: int) -> None:
        self.entries: dict[bytes, Entry] = {}
        self._siblings: dict[tuple[bytes, int], dict[Entry, None]] = {}
        self._events, self._window = events, window

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self._siblings.setdefault((entry.parent, entry.tokens[0]), {})[entry] = None
        self._events.record("stored", self._window, entry)

    def move(self, entry: Entry, block: int, *, on_host: bool) -> None:
        entry.block, entry.on_host = block, on_host
        self._events.record("updated", self._window, entry)

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.key]
        family = entry.parent, entry.tokens[0]
        del self._siblings[family][entry]
        if not self._siblings[family]:
            del self._siblings[family]
        self._events.record("removed", self._window, entry)

    def alike(self, parent: bytes, tokens: "array[int]") -> list[tuple[int, bytes]]:
        """Entries after `parent` that begin as `tokens` does: how many tokens match, and the key."""
        newest = islice(reversed(self._siblings.get((parent, tokens[0]), {})), PARTIAL_CANDIDATES)
        return [(_common_length(entry.tokens, tokens), entry.key) for entry in newest]


def _common_length(first: "array[int]", second: "array[int]") -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
