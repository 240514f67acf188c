"""Text that a terminal shows and does not obey."""

import re

_OBEYED = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"  # Control characters, among them the starts of escape sequences.
    r"|\r(?!\n)"  # Outside a Windows line ending, it overwrites the line.
    r"|[\u202a-\u202e\u2066-\u2069]"  # These reorder the text that follows.
    r"|[\ud800-\udfff]"  # A file name's undecodable bytes.
)


def printable(text: str) -> str:
    r"""`text` with its control characters spelled out, such as `\x1b`. Newlines and tabs are kept."""
    return _OBEYED.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)
