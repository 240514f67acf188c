"""Which replica a request should go to: the one that has seen most of its prefix, unless that is too busy."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

Replica = TypeVar("Replica", bound=Hashable)

SHORTEST_PREFIX = 128
"""In bytes of JSON. Each further prefix that is compared is half as long again."""
MAX_REMEMBERED = 2**18
BUSIER_BY_SHARE, BUSIER_BY_REQUESTS = 1.25, 8
"""How much more a replica may have than the least busy, and still be preferred."""


class _Prefix(msgspec.Struct):
    """Its fields stay JSON, so that nothing is tokenized, or even parsed, twice."""

    model: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    prompt_cache_key: str | None = None


def prefix_keys(body: bytes) -> list[bytes]:
    """Digests of ever longer starts of a request's prompt. A body that makes no sense has none."""
    try:
        found = msgspec.json.decode(body, type=_Prefix)
    except (ValueError, RecursionError):
        return []
    digest = hashlib.blake2b(found.model, digest_size=16)
    if found.prompt_cache_key:
        digest.update(found.prompt_cache_key.encode())
        return [digest.digest()]
    text, keys, start, end = b"".join([found.tools, found.messages, found.prompt]), [], 0, SHORTEST_PREFIX
    while end <= len(text):
        digest.update(text[start:end])
        keys.append(digest.digest())
        start, end = end, end + end // 2
    return keys


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        self._last_at: OrderedDict[bytes, Replica] = OrderedDict()
        self._turn = 0

    def rank(self, keys: Sequence[bytes], loads: Mapping[Replica, int]) -> list[Replica]:
        """The replicas, best first. Those that are equally good take turns."""
        most = min(loads.values()) * BUSIER_BY_SHARE + BUSIER_BY_REQUESTS
        shared = {self._last_at.get(key): length for length, key in enumerate(keys, 1)}
        replicas = list(loads)
        self._turn = (self._turn + 1) % len(replicas)
        ranked = sorted(
            replicas[self._turn :] + replicas[: self._turn],
            key=lambda each: (-shared.get(each, 0) if loads[each] <= most else 0, loads[each]),
        )
        for key in keys:
            self._last_at[key] = ranked[0]
            self._last_at.move_to_end(key)
        while len(self._last_at) > MAX_REMEMBERED:
            self._last_at.popitem(last=False)
        return ranked
