"""The encoding of a text file that a user hands us."""

import json

NOT_TEXT = "not UTF-8 or UTF-16 text; save the file as UTF-8"
"""What to say of a file that does not decode as `encoding_of` names it, or that then holds a NUL."""


def encoding_of(start: bytes) -> str:
    """The codec for a file with these first bytes, of which four are enough. It drops a byte order mark.

    This is the fixed rule that JSON and YAML share: the mark if there is one, else the zero bytes of the
    first character, else UTF-8. Detectors that go by statistics misread short files without an error.
    """
    return json.detect_encoding(start)
