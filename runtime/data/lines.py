"""A data file's text, line by line, with a bound on how much of it one record may take."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from llmctl.recipes.encoding import NOT_TEXT
from llmctl.recipes.errors import InputError
from llmctl.runtime.data.record import MAX_CHARACTERS, too_large


class Lines:
    """Iterating refuses a record that is too large. The reader says where each starts."""

    def __init__(self, path: Path, text: IO[str]) -> None:
        """`text` is decoded with `surrogateescape`, so that a wrong byte can be traced to its line."""
        self.number = 0
        """The line that was read last."""
        self._path, self._text = path, text
        self._in_line, self._unread = False, ""
        self._record_line, self._record_size = 1, 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not (line := self.read()):
            raise StopIteration
        self._record_size += len(line)
        if self._record_size > MAX_CHARACTERS:
            raise too_large(f"{self._path}:{self._record_line}")
        return line

    def start_record(self) -> str:
        """The next line starts a record. Returns its place."""
        self._record_line, self._record_size = self.number + 1, 0
        return f"{self._path}:{self._record_line}"

    def read(self) -> str:
        """The next line, or of a line beyond the limit a piece just over it. Empty at the end of the file."""
        piece, self._unread = self._unread or self._text.readline(MAX_CHARACTERS + 2), ""
        if piece and not self._in_line:
            self.number += 1
            piece = piece.removeprefix("\ufeff")  # Files that were joined keep their marks.
        self._in_line = not piece.endswith("\n")
        if not _is_text(piece):
            raise InputError(f"{self._path}:{self.number}: this is {NOT_TEXT}")
        return piece

    def unread(self, line: str) -> None:
        """Put back the line that was just read."""
        self._unread, self._in_line = line, False
        self.number -= 1


def _is_text(piece: str) -> bool:
    try:
        return b"\0" not in piece.encode()
    except UnicodeEncodeError:
        return False
