"""Masks inside a JSON string that has a `maxLength`, without asking llguidance for each.

There its state changes with every character, and near the bound it reads nearly every token, only to find
that the short ones fit. But from one character to the next, a mask only loses the tokens that no longer fit.
"""

import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from llmctl.runtime.text.guided import WHITESPACE

PROBE = "~"
"""In a schema that never names it, only a free string takes this character."""
MOST_PROBES = 256
"""A string with room for more is left to llguidance, whose masks are quick there."""
_PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]+')
_ESCAPE = re.compile(rb"\\(?:u.{0,4}|.?)", re.DOTALL)
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_USUAL_OPTIONS = {"whitespace_pattern": WHITESPACE}, {"whitespace_flexible": False}


class TokenLengths:
    """What each token of a vocabulary does to a string."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        ids = range(tokenizer.vocab_size)
        texts = [b"" if tokenizer.is_special_token(each) else tokenizer.decode_bytes([each]) for each in ids]
        self.plain = list(map(_plain_length, texts))
        """The length of a token of whole characters that need no escape, and otherwise 0."""
        self.quotes = {each for each in ids if b'"' in texts[each]}
        needs = [length or _room_needed(text) for text, length in zip(texts, self.plain, strict=True)]
        fitting = np.pad(needs, (0, -len(ids) % 32)) <= np.arange(MOST_PROBES)[:, None]
        self.fitting = list(np.packbits(fitting, axis=1, bitorder="little").view(np.int32))
        """By the characters that a string has left, a mask of the tokens that add no more."""
        self.probe = [texts.index(PROBE.encode())] if PROBE.encode() in texts else []
        self.quote = texts.index(b'"') if b'"' in texts else None

    def shortcut(self, grammar: str) -> "Shortcut | None":
        """For a grammar that has use for one."""
        if self.probe and self.quote is not None and (bound := longest_bound(grammar)):
            return Shortcut(self, self.probe * min(bound + 1, MOST_PROBES))
        return None


@dataclass(slots=True)
class Shortcut:
    """Follows an output through its strings."""

    lengths: TokenLengths
    probes: list[int]
    """A bounded string takes fewer."""
    num_read: int = 0
    room: int = 0
    """The characters that the string has left, or 0 outside of one and within a character."""
    is_bounded: bool = False
    """If not, it may have more."""
    first: np.ndarray | None = None
    """The earliest of this string's masks in which it could be closed."""

    def copy(self, prompt_len: int) -> "Shortcut":
        return Shortcut(self.lengths, self.probes, prompt_len)

    def fill(self, matcher: LLMatcher, tokens: "array[int]", mask: np.ndarray) -> bool:
        """Write the mask of a matcher that has read these tokens. False if only the matcher knows it."""
        lengths, probes_again = self.lengths, False
        least = 0 if self.is_bounded else len(self.probes) // 2
        for token in tokens[self.num_read :]:
            if 0 < lengths.plain[token] < self.room - least:
                self.room -= lengths.plain[token]
            elif token in lengths.quotes:
                self.first, probes_again = None, True
            elif self.room or self.first is not None:
                probes_again = True
        self.num_read = len(tokens)
        if probes_again:
            self.room = matcher.validate_tokens(self.probes)
            self.is_bounded = self.room < len(self.probes)
        if self.first is None or not self.room:
            return False
        np.bitwise_and(self.first, lengths.fitting[self.room], out=mask)
        return True

    def learn(self, mask: np.ndarray) -> None:
        """See the matcher's mask, where `fill` had none. Until `minLength`, a later one may allow more."""
        quote = self.lengths.quote
        if self.room and self.is_bounded and quote is not None and mask[quote // 32] >> quote % 32 & 1:
            self.first = mask.copy()


class Grammar(NamedTuple):
    """A compiled grammar at its start, which is there to be copied."""

    matcher: LLMatcher
    shortcut: Shortcut | None


def longest_bound(grammar: str) -> int:
    """Its greatest `maxLength`. 0 unless lengths alone decide how a string that takes the probe goes on."""
    if '"maxLength"' not in grammar or PROBE in grammar:
        return 0
    first, *others = json.loads(grammar)["grammars"]
    schema, bound = first.get("json_schema"), 0
    if others or not schema or schema.get("x-guidance") not in _USUAL_OPTIONS:
        return 0
    for key, value in _entries(schema):
        if key in ("patternProperties", "propertyNames") or (
            key in ("pattern", "format") and isinstance(value, str)
        ):
            return 0
        # Two branches could both take a string, with other bounds or with other text after it.
        if key in ("anyOf", "oneOf") and isinstance(value, list) and sum(map(_may_hold_text, value)) > 1:
            return 0
        if key == "maxLength" and isinstance(value, int):
            bound = max(bound, value)
    return bound


def _may_hold_text(schema: Any) -> bool:
    return not (isinstance(schema, dict) and schema.get("type") in ("null", "boolean", "integer", "number"))


def _plain_length(text: bytes) -> int:
    characters = text.decode(errors="surrogateescape")
    return len(characters) if _PLAIN.fullmatch(characters) else 0


def _room_needed(text: bytes) -> int:
    """The characters that it begins before it closes the string."""
    return len(_ESCAPE.sub(b"_", text).partition(b'"')[0].translate(None, _CONTINUATIONS))


def _entries(schema: Any) -> Iterator[tuple[str, Any]]:
    """Those of every object in it, however deep."""
    values = [schema]
    for value in values:
        if isinstance(value, dict):
            yield from value.items()
            values += value.values()
        elif isinstance(value, list):
            values += value
