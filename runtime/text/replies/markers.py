"""The tokens that give a reply its structure, such as `<think>`."""

import re
from collections.abc import Iterable

from llmctl.runtime.text.guided import literal
from llmctl.runtime.text.tokenizer import Tokenizer

_MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
_FIRST_SIGN = 0xD800


class Markers:
    """A marker that the model has a token for counts only as that token. Others are plain text.

    A parser sees such a token as a sign: a lone surrogate, which no decoded text holds. So a string that only
    spells `</think>` is not mistaken for it.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        control = tokenizer.control_tokens
        self.ids = {
            each: control[each] for text in texts for each in _MARKER.findall(text) if each in control
        }
        self.signs = {token: chr(sign) for sign, token in enumerate(self.ids.values(), _FIRST_SIGN)}
        self.shown = {
            skip: {
                ord(sign): tokenizer.decode([token], skip_special_tokens=skip)
                for token, sign in self.signs.items()
            }
            for skip in (False, True)
        }
        """By `skip_special_tokens`: what the output's text has for each sign."""

    def signed(self, text: str) -> str:
        """As a parser sees it."""
        return _MARKER.sub(lambda found: self.signs.get(self.ids.get(found[0], -1), found[0]), text)

    def lark(self, text: str) -> str:
        pieces = filter(None, _MARKER.split(text))
        return " ".join(f"<[{self.ids[each]}]>" if each in self.ids else literal(each) for each in pieces)

    def is_plain(self, text: str) -> bool:
        return self.signed(text) == text
