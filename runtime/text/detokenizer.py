"""A sequence's text, token by token."""

import functools
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from llmctl.runtime.text.stops import StopScanner, index_stops
from llmctl.runtime.text.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to."""
MAX_UNFINISHED_BYTES = 3
MAX_CONTEXT = 16
"""How many earlier tokens are enough to decode the next one."""
_TEXTS = WeakKeyDictionary[Tokenizer, tuple[dict[int, str] | None, ...]]()


class Detokenizer:
    """`text` only grows: it never holds half a character, or what may be the start of a stop string.

    Stop strings are looked for both in the text and in the text with its special tokens spelled out. One that
    is completed by any of the first `min_tokens` tokens is passed over, just as no end token is among those.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
        include_stop: bool = False,
    ) -> None:
        decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._tokenizer = tokenizer
        self._window = _Window(decode, prompt_ids, _known_texts(tokenizer, skip_special_tokens))
        self._min_tokens, self._num_tokens = min_tokens, 0
        self._stops = index_stops(tuple(stop))
        # The first scanner also sees the special tokens that the text leaves out.
        self._scanners = [StopScanner(self._stops) for _ in range(1 + skip_special_tokens)] if stop else []
        self._include_stop = include_stop
        self.stop_string: str | None = None
        """The one that has been met."""
        self._pieces: list[str] = []
        self._length = 0  # Of the pieces together.
        self._held = ""
        self._text, self._num_joined = "", 0

    @property
    def text(self) -> str:
        if self._num_joined < len(self._pieces):
            self._text += "".join(self._pieces[self._num_joined :])
            self._num_joined = len(self._pieces)
        return self._text

    @property
    def length(self) -> int:
        """Of the text together with what is held back."""
        return self._length + len(self._held)

    def push(self, token_id: int) -> bool:
        """Take the next token. True once a stop string has been met."""
        if self.stop_string:
            return True
        self._num_tokens += 1
        new = self._window.push(token_id)
        if new is not None:
            self._add(new)
        elif self._scanners:
            self._add_skipped(self._tokenizer.decode([token_id], skip_special_tokens=False))
        return bool(self.stop_string)

    def finish(self) -> None:
        """The sequence has ended: add what was held back."""
        if not self.stop_string:
            self._add(self._window.flush())
            self._release(self.length)

    def _add(self, new: str) -> None:
        if not self._scanners:
            self._pieces.append(new)
            self._length += len(new)
            return
        start = self.length
        self._held += new
        if self._candidates() or not self._stops.first_characters.isdisjoint(new):
            # By character, so that the stop string that ends first wins however the text was tokenized.
            for offset, character in enumerate(new, start):
                if self._stop_at([scanner.feed(character, offset) for scanner in self._scanners], offset + 1):
                    return
        self._release(min(self._candidates(), default=start + len(new)))

    def _add_skipped(self, spelling: str) -> None:
        end = self.length
        if not any(self._stop_at([self._scanners[0].feed(character, end)], end) for character in spelling):
            self._release(min(self._candidates(), default=end))

    def _candidates(self) -> list[int]:
        """Where stop strings may have started."""
        return [scanner.offsets[0] for scanner in self._scanners if scanner.offsets]

    def _stop_at(self, matches: list[tuple[int, str] | None], end: int) -> bool:
        if any(matches) and self._num_tokens > self._min_tokens:
            start, self.stop_string = min(filter(None, matches))
            self._release(end if self._include_stop else start)
            self._held = ""
        return bool(self.stop_string)

    def _release(self, end: int) -> None:
        if count := end - self._length:
            self._pieces.append(self._held[:count])
            self._held, self._length = self._held[count:], end


def _known_texts(tokenizer: Tokenizer, skip_special_tokens: bool) -> dict[int, str] | None:
    """Where a token's text can be looked up, if the tokenizer just joins its tokens' bytes."""
    if tokenizer not in _TEXTS:
        _TEXTS[tokenizer] = ({}, {}) if tokenizer.is_byte_level else (None, None)
    return _TEXTS[tokenizer][skip_special_tokens]


class _Window:
    """Decodes a token together with a few before it, since its text depends on them."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt_ids: Sequence[int], texts: dict[int, str] | None
    ) -> None:
        self._decode, self._texts = decode, texts
        self._ids: list[int] = []
        self._num_settled = 0  # The first ids, which are only context.
        self._decoded = ""
        self._taken = 0  # How many characters of `_decoded` have been handed out.
        self._restart(self._context(prompt_ids))

    def push(self, token_id: int) -> str | None:
        """The whole characters that this token adds. None if it has no text, as a skipped special token."""
        if self._texts is not None and len(self._ids) == self._num_settled:
            if (text := self._texts.get(token_id)) is None:
                text = self._texts[token_id] = self._decode([token_id])
            if text and UNFINISHED not in text:  # Whole characters follow whole characters.
                self._ids, self._num_settled, self._decoded, self._taken = [token_id], 1, text, len(text)
                return text
        decoded = self._decode([*self._ids, token_id])
        # Twice, because one lone space decodes to nothing too.
        if decoded == self._decoded and not self._decode([token_id, token_id]):
            return None
        # The text gets shorter when bytes join into a character, which may be a real U+FFFD.
        whole = decoded if len(decoded) < len(self._decoded) else decoded.rstrip(UNFINISHED)
        new = whole[self._taken :]
        self._ids.append(token_id)
        self._decoded, self._taken = decoded, self._taken + len(new)
        if new and whole == decoded:
            self._restart(self._ids[self._num_settled :])
        elif len(self._ids) - self._num_settled > 2 * MAX_CONTEXT:
            new += self._slide()
        return new

    def flush(self) -> str:
        rest = self._decoded[self._taken :]
        self._restart([])
        return rest

    def _slide(self) -> str:
        """Shorten a window that keeps ending in U+FFFD. Only its last few can still become a character."""
        waiting = self._decoded[self._taken :]
        final = waiting[:-MAX_UNFINISHED_BYTES]
        self._restart(self._ids[-MAX_CONTEXT:])
        self._num_settled, self._taken = 0, max(0, self._taken - (len(waiting) - len(final)))
        return final

    def _context(self, prompt_ids: Sequence[int]) -> list[int]:
        """The shortest end of the prompt that is whole characters."""
        for size in range(1, min(len(prompt_ids), MAX_CONTEXT) + 1):
            text = self._decode(prompt_ids[-size:])
            if text and UNFINISHED not in text:
                return list(prompt_ids[-size:])
        return []

    def _restart(self, settled: list[int]) -> None:
        self._ids, self._num_settled = settled, len(settled)
        self._decoded = self._decode(settled)
        self._taken = len(self._decoded)
