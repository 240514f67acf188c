"""Streaming the records out of a file or a folder, in whichever form it was saved."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.recipes.encoding import encoding_of
from llmctl.recipes.errors import InputError
from llmctl.runtime.data.arrow_records import read_arrow, read_parquet
from llmctl.runtime.data.csv_records import read_table
from llmctl.runtime.data.json_records import read_json_records
from llmctl.runtime.data.lines import Lines
from llmctl.runtime.data.record import Record
from llmctl.runtime.data.splits import JSON, TABLES, data_files, suffix_of
from llmctl.runtime.host.files import LFS_POINTER


def read_records(path: Path | str, split: str | None = None) -> Iterator[Record]:
    """The records of a file, or of the data files under a folder, read as they are asked for.

    A text file holds a record a line, but inside a folder each text file is one record. Of a folder that
    has splits, only `split` is read, if it is given.
    """
    path = Path(os.path.expanduser(path))
    if not os.path.isdir(path):
        yield from _read_file(path, whole=False)
        return
    for file in data_files(path, split):
        yield from _read_file(file, whole=True)


def _read_file(path: Path, *, whole: bool) -> Iterator[Record]:
    suffix = suffix_of(path)
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            start = raw.peek(64)
            if start.startswith(LFS_POINTER):
                raise InputError(f"{path} is a Git LFS pointer, not data; run `git lfs pull`")
            if start.startswith(b"PK\3\4"):
                raise InputError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
            if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
                yield from read_parquet(path)
            elif suffix == ".arrow":
                yield from read_arrow(path)
            else:
                with io.TextIOWrapper(raw, encoding_of(start), errors="surrogateescape") as text:
                    yield from _read_lines(path, Lines(path, text), suffix, whole=whole)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path}: can't be read: {getattr(error, 'strerror', None) or error}") from None


def _read_lines(path: Path, lines: Lines, suffix: str, *, whole: bool) -> Iterator[Record]:
    if suffix in TABLES:
        return read_table(path, lines, prefer_tabs=suffix == ".tsv")
    if suffix in JSON or _starts_as_json(lines):  # trtllm-bench's JSONL files are usually named .txt.
        return read_json_records(path, lines)
    return _document(path, lines) if whole else _each_line(lines)


def _starts_as_json(lines: Lines) -> bool:
    """Whether the first line that is not blank is a JSON object. The blank ones are used up."""
    while (line := lines.read()).isspace():
        pass
    if not line:
        return False
    lines.unread(line)
    if len(line) > 2**20:  # Not worth parsing twice.
        return bool(re.match(r'\s*\{\s*"', line))
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line, parse_int=str))
    except (ValueError, RecursionError):
        return False


def _document(path: Path, lines: Lines) -> Iterator[Record]:
    text = io.StringIO()
    text.writelines(lines)
    if document := text.getvalue().strip("\n"):
        yield Record.of(f"{path}:1", [("text", document)])


def _each_line(lines: Lines) -> Iterator[Record]:
    where = lines.start_record()
    for line in lines:
        if not line.isspace():
            yield Record(where, {"text": line.removesuffix("\n")})
        where = lines.start_record()
