"""Log-probabilities in OpenAI's two layouts, which name tokens by their text."""

import codecs
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llmctl.runtime.text.detokenizer import UNFINISHED
from llmctl.runtime.text.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(
    zip(
        map(chr, [*_VISIBLE, *range(256, 324)]),
        [*_VISIBLE, *sorted({*range(256)} - {*_VISIBLE})],
        strict=True,
    )
)
"""A byte-level vocabulary writes a visible byte as itself, and the others as the characters from 256 on."""

Scored = tuple[int, float | None, Mapping[int, float] | None]
"""A token, its log-probability, and those of the likeliest at its place. A prompt's first has neither."""


class Spelling(NamedTuple):
    text: str
    """Part of a character is written as in `bytes:\\xe2\\x80`, so that no two tokens read the same."""
    raw: bytes
    is_special: bool


class Spellings:
    """Each token's, worked out once."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self.of = tokenizer, functools.cache(self._spell)

    def _spell(self, token: int) -> Spelling:
        if not (self._tokenizer and (raw := _bytes_of(self._tokenizer, token))):
            return Spelling(f"token_id:{token}", b"", True)
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return Spelling(text, raw, not self._tokenizer.decode([token, token]))


def _bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    # The second of two, since a text's first token may lose its space.
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    if UNFINISHED in once:
        piece = tokenizer.piece(token)
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        if all(character in _BYTES for character in piece):
            return bytes(map(_BYTES.__getitem__, piece))
    return twice[len(once) :].encode()


def chat_logprobs(spellings: Spellings, scored: Iterable[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelling = spellings.of(token)
        return {"token": spelling.text, "logprob": _finite(logprob), "bytes": list(spelling.raw)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for token, logprob, top in scored
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Of one choice. It keeps its place in the choice's text from one chunk to the next."""

    def __init__(self, spellings: Spellings, *, skip_special_tokens: bool) -> None:
        self._spell, self._skips, self._offset = spellings.of, skip_special_tokens, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def describe(self, scored: Iterable[Scored]) -> dict[str, list]:
        columns: dict[str, list] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in scored:
            spelling, likeliest = self._spell(token), dict[str, float | None]()
            for each, own in {**(top or {}), token: logprob}.items():
                likeliest.setdefault(self._spell(each).text, _finite(own))
            row = spelling.text, _finite(logprob), None if logprob is None else likeliest, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            if not (self._skips and spelling.is_special):
                self._offset += len(self._decoder.decode(spelling.raw))
        return columns


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, IMPOSSIBLE)
