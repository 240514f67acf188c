"""A sequence's text, token by token."""

from collections.abc import Sequence

from llmctl.runtime.text.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to."""
MAX_CONTEXT = 16


class Detokenizer:
    """`text` only grows: it never holds half a character, or what may be the start of a stop string.

    A token's text depends on the tokens before it, so a short window is decoded: the last tokens whose
    text is settled, then the newer ones.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: tuple[str, ...] = ()) -> None:
        self.text = ""
        self._decode, self._stop = tokenizer.decode, stop
        self._held = ""
        self._stopped = False
        self._taken = 0  # How many characters of the window's text have been dealt with.
        self._restart(self._context(prompt_ids))

    def push(self, token_id: int) -> bool:
        """Take the next token. True once a stop string has been met."""
        if self._stopped:
            return True
        self._window.append(token_id)
        decoded = self._decode(self._window)
        whole = decoded.rstrip(UNFINISHED)
        if len(whole) > self._taken:
            self._release(whole[self._taken :])
            self._taken = len(whole)
            if whole == decoded:
                self._restart(self._window[self._settled :])
        elif not self._decode(
            [token_id, token_id]
        ):  # A special token. One lone space decodes to nothing too.
            self._window.pop()
        return self._stopped

    def finish(self) -> None:
        """The sequence has ended: add what was held back."""
        if not self._stopped:
            self._release(self._decode(self._window)[self._taken :])
            self._restart([])
            self.text, self._held = self.text + self._held, ""

    def _context(self, prompt_ids: Sequence[int]) -> list[int]:
        """The shortest end of the prompt that is whole characters."""
        for size in range(1, min(len(prompt_ids), MAX_CONTEXT) + 1):
            text = self._decode(prompt_ids[-size:])
            if text and UNFINISHED not in text:
                return list(prompt_ids[-size:])
        return []

    def _restart(self, settled: list[int]) -> None:
        self._window, self._settled = settled, len(settled)
        self._taken = len(self._decode(settled))

    def _release(self, new: str) -> None:
        pending = self._held + new
        # The stop string that ends first wins, so the cut does not depend on how the text was tokenized.
        hits = [(start + len(stop), start) for stop in self._stop if (start := pending.find(stop)) >= 0]
        if hits:
            self.text, self._held, self._stopped = self.text + pending[: min(hits)[1]], "", True
            return
        starts = range(len(pending)) if self._stop else ()
        cut = next((i for i in starts if any(s.startswith(pending[i:]) for s in self._stop)), len(pending))
        self.text, self._held = self.text + pending[:cut], pending[cut:]
