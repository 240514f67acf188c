"""Quick masks for the last characters of a JSON string that has a `maxLength`.

There llguidance reads nearly every token, only to find that the short ones fit. Most tokens are *plain*: they
hold whole characters that need no escape, so their length alone decides. A second matcher of the same
grammar judges the others, in a vocabulary that has only those and single bytes.
"""

import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llmctl.runtime.text.guided import WHITESPACE

AMPLE = 30
"""With room for so many characters, llguidance's own masks are quick."""
PROBE = "~"
"""In a schema that never names it, only a free string takes this character."""
_PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]+')
_OPENS = re.compile(rb'["\\\x80-\xff]')
_USUAL_OPTIONS = {"whitespace_pattern": WHITESPACE}, {"whitespace_flexible": False}


class ShortVocabulary:
    """A vocabulary without its plain tokens of several bytes, in which the others keep their ids."""

    bos_token_id = None

    def __init__(self, whole: LLTokenizer) -> None:
        ids = range(whole.vocab_size)
        texts = [b"" if whole.is_special_token(each) else whole.decode_bytes([each]) for each in ids]
        self._bytes = {text[0]: each for each, text in enumerate(texts) if len(text) == 1}
        lengths = list(map(self._plain_length, texts))
        padded = np.pad(lengths, (0, -len(ids) % 32))
        fitting = (padded > 0) & (padded <= np.arange(AMPLE)[:, None])
        self.plain_masks = np.packbits(fitting, axis=1, bitorder="little").view(np.int32)
        """By the characters that are left, the plain tokens that fit."""
        self.spellings = [tuple(self(texts[each])) if lengths[each] else (each,) for each in ids]
        self.openers = {each for each in ids if not lengths[each] and _OPENS.search(texts[each])}
        """The tokens that may start a string, or end a character that began in the token before."""
        self.probes = self(PROBE.encode()) * AMPLE
        self.tokens = [b"" if length else text for text, length in zip(texts, lengths, strict=True)]
        self.eos_token_id = whole.eos_token
        self._tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])

    def __call__(self, text: bytes) -> list[int]:
        """With `tokens` and the two ids, this is what llguidance asks of a tokenizer."""
        return [self._bytes[byte] for byte in text if byte in self._bytes]

    def shortcut(self, grammar: str) -> "Shortcut | None":
        """For a grammar that has use for one."""
        if not (self.probes and lengths_decide(grammar)):
            return None
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        return None if matcher.is_error() else Shortcut(self, matcher)

    def _plain_length(self, text: bytes) -> int:
        """In characters. 0 for a token that stays."""
        characters = text.decode(errors="surrogateescape")
        is_plain = len(text) > 1 and _PLAIN.fullmatch(characters) and self._bytes.keys() >= set(text)
        return len(characters) if is_plain else 0


@dataclass(slots=True)
class Shortcut:
    """The second matcher. It catches up with an output only when its mask is wanted."""

    vocabulary: ShortVocabulary
    matcher: LLMatcher
    num_matched: int = 0
    room: int = 0
    """The characters that the string had left when it was last asked, up to `AMPLE`."""

    def copy(self, prompt_len: int) -> "Shortcut":
        return Shortcut(self.vocabulary, self.matcher.deep_copy(), prompt_len)

    def plain_mask(self, first: LLMatcher, tokens: "array[int]") -> np.ndarray | None:
        """If the first matcher, after these tokens, is near a string's bound: what this one's mask lacks."""
        if self.room or (tokens and tokens[-1] in self.vocabulary.openers):
            self.room = first.validate_tokens(self.vocabulary.probes)
        if not 0 < self.room < AMPLE:
            return None
        spelled = map(self.vocabulary.spellings.__getitem__, tokens[self.num_matched :])
        self.matcher.consume_tokens(list(chain.from_iterable(spelled)))
        self.num_matched = len(tokens)
        return None if self.matcher.is_error() else self.vocabulary.plain_masks[self.room]


class Grammar(NamedTuple):
    """A compiled grammar's matchers at its start, which are there to be copied."""

    matcher: LLMatcher
    shortcut: Shortcut | None


def lengths_decide(grammar: str) -> bool:
    """Whether it bounds a string, and every string that takes the probe takes any plain text as long."""
    if '"maxLength"' not in grammar or PROBE in grammar:
        return False
    first, *others = json.loads(grammar)["grammars"]
    schema = first.get("json_schema")
    if others or not schema or schema.get("x-guidance") not in _USUAL_OPTIONS:
        return False
    keywords, branches = set[str](), False
    for key, value in _entries(schema):
        if key == "patternProperties" or (key in ("pattern", "format") and isinstance(value, str)):
            return False
        if key in ("anyOf", "oneOf") and isinstance(value, list):
            branches |= sum(each != {"type": "null"} for each in value) > 1
        keywords.add(key)
    # A constant in one branch could go on past the bound of a string in another.
    return not branches or keywords.isdisjoint(("enum", "const"))


def _entries(schema: Any) -> Iterator[tuple[str, Any]]:
    """Those of every object in it, however deep."""
    values = [schema]
    for value in values:
        if isinstance(value, dict):
            yield from value.items()
            values += value.values()
        elif isinstance(value, list):
            values += value
