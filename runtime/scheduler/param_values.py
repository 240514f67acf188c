"""The values of `SamplingParams`, before their types are checked: how large they may be, and copying them."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from operator import length_hint
from typing import Any

from llmctl.recipes.errors import InputError

MAX_INTEGER_BITS = 1024
MAX_TOKEN_IDS = 2**19
"""In one field. It is twice the largest vocabularies."""
MAX_STRINGS, MAX_CHARACTERS = 2**16, 2**20
"""In `stop`, and in `bad_words`."""


def require_within_limits(name: str, value: Any) -> None:
    """Looks only at lengths, so that nothing huge is copied first."""
    if not isinstance(value, Collection) or getattr(value, "ndim", 1) == 0:
        return
    items = [value] if isinstance(value, str) else value
    if name in ("stop", "bad_words"):
        (most_items, kind), (most, unit) = (MAX_STRINGS, "strings"), (MAX_CHARACTERS, "characters")
    else:
        most_items, kind = most, unit = MAX_TOKEN_IDS, "token ids"
    if len(items) > most_items:
        raise InputError(f"{name} holds more than {most_items:,} {kind}, the limit; give fewer")
    if sum(length_hint(item, 1) for item in items) > most:
        raise InputError(f"{name} holds more than {most:,} {unit} in all, the limit; give fewer")


def plain(value: Any) -> Any:
    """A copy made of Python's own numbers and containers. NumPy's integers overflow, and can't be sent."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool | str | bytes | None):
        return value
    if isinstance(value, Integral):
        if int(value).bit_length() > MAX_INTEGER_BITS:
            raise OverflowError
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping):  # JSON can only write a token id as a string.
        ids = (
            int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value
        )
        return dict(zip(map(plain, ids), map(plain, value.values()), strict=True))
    if isinstance(value, Collection):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value
