"""Streaming records out of text, JSONL, JSON, CSV and Parquet files, as people save them."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import LFS_POINTER

T = TypeVar("T")

MAX_PROBLEMS = 20
_DOCUMENTS = (".txt", ".md", ".text")
_TABLES = (".csv", ".tsv")
_JSON = (".json", ".jsonl", ".ndjson")
_CHUNK = 1 << 16
_UNDECODED = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Record:
    """One line, row or element. A line of plain text, or a bare JSON string, is the field `text`."""

    where: str
    """The file and line, to begin an error message with."""
    fields: dict[str, Any]
    """By name in lower case. Nulls and blank strings are left out."""
    blank: frozenset[str] = frozenset()
    """The names of those."""

    @classmethod
    def of(cls, where: str, pairs: Iterable[tuple[str, Any]]) -> "Record":
        fields = {}
        for name, value in pairs:
            key = re.sub(r"[\s-]+", "_", name.strip().lower())
            if key in fields:
                raise InputError(f"{where}: the field {key!r} appears twice; keep one")
            fields[key] = value
        filled = {key: value for key, value in fields.items() if not _blank(value)}
        return cls(where, filled, frozenset(fields.keys() - filled.keys()))

    def find(self, *names: str) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if name in self.fields), None)

    def require(self, *names: str) -> str:
        name = self.find(*names)
        if name is None:
            if empty := self.blank.intersection(names):
                raise InputError(f"{self.where}: {min(empty)} is empty; fill it in, or remove the record")
            found = ", ".join(map(repr, self.fields)) or "nothing"
            raise InputError(f"{self.where}: expected a field {' or '.join(map(repr, names))}, found {found}")
        return name

    def text(self, *names: str) -> str:
        """The string in the first of these fields that the record has."""
        name = self.require(*names)
        value = self.fields[name]
        if not isinstance(value, str):
            raise self._wrong(name, "text")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise self._wrong(name, "text without half of a surrogate pair")
        return value

    def count(self, *names: str) -> int:
        """A positive integer, which a spreadsheet may have saved as `128.0` or as text."""
        name = self.require(*names)
        value = self.fields[name]
        if isinstance(value, str) and re.fullmatch(r"\s*\d+[.,]\d{3}\s*", value):
            raise self._wrong(name, "a positive integer, written without separators")
        number = _whole(value)
        if number is None or number < 1:
            raise self._wrong(name, "a positive integer")
        return number

    def token_ids(self, *names: str) -> list[int]:
        """A list of ids. In a table's cell they are set apart by commas or spaces."""
        name = self.require(*names)
        value = self.fields[name]
        if isinstance(value, str):
            value = value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        ids = [item if type(item) is int else _whole(item) for item in value] if type(value) is list else []
        valid = [item for item in ids if item is not None and item >= 0]
        if not valid or len(valid) < len(ids):
            raise self._wrong(name, "a list of one or more token ids")
        return valid

    def _wrong(self, name: str, expected: str) -> InputError:
        return InputError(f"{self.where}: {name} must be {expected}, not {self.fields[name]!r:.60}")


def read_records(path: Path | str) -> Iterator[Record]:
    """The records of a file, or of every data file under a folder, read as they are asked for.

    A text file holds a record a line, but inside a folder each text file is one record.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        yield from _read_file(path, whole=False)
        return
    files = [
        file
        for file in sorted(path.rglob("*"))
        if _suffix(file) in (*_DOCUMENTS, *_TABLES, *_JSON, ".parquet")
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and file.name.lower() not in ("readme.md", "dataset_info.json", "dataset_infos.json")
        and file.is_file()
    ]
    if not files:
        raise InputError(f"{path}: this folder holds no text, JSONL, JSON, CSV or Parquet file")
    for file in files:
        yield from _read_file(file, whole=True)


def parse_all(records: Iterable[Record], parse: Callable[[Record], T]) -> Iterator[T]:
    """Parse each record. Those that are wrong are passed over, and raised together at the end."""
    problems, count = [], 0
    try:
        for record in records:
            try:
                parsed = parse(record)
            except InputError as error:
                count += 1
                if count <= MAX_PROBLEMS:
                    problems.append(str(error))
            else:
                yield parsed
    except InputError as error:  # Broken syntax: nothing after it can be read.
        problems.append(str(error))
    if count > MAX_PROBLEMS:
        problems.append(f"and {count - MAX_PROBLEMS} more records that are wrong")
    if problems:
        raise InputError("\n".join(problems))


def _blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _whole(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and not isinstance(value, bool) else None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, *, whole: bool) -> Iterator[Record]:
    suffix = _suffix(path)
    try:
        with _open(path) as raw:
            start = raw.peek(64)
            if start.startswith(LFS_POINTER):
                raise InputError(f"{path} is a Git LFS pointer, not data; run `git lfs pull`")
            if start.startswith(b"PK\3\4"):
                raise InputError(f"{path} is a workbook or an archive; save it as CSV, or unpack it")
            if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
                yield from _parquet(path)
                return
            with io.TextIOWrapper(raw, _encoding(start), errors="surrogateescape") as text:
                lines = _checked(path, text)
                if suffix in _TABLES:
                    yield from _table(path, lines)
                elif suffix in _JSON:
                    yield from _JsonStream(path, lines).records()
                else:
                    yield from _text(path, lines, whole=whole)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path}: can't be read: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[0:256:2].count(0), start[1:256:2].count(0)
    if max(even, odd) > len(start[:256]) // 4:  # With no mark, UTF-16 shows in the zero half of ASCII.
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _checked(path: Path, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if _UNDECODED.search(line):
            raise InputError(f"{path}:{number}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
        yield line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def _text(path: Path, lines: Iterator[str], *, whole: bool) -> Iterator[Record]:
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    lines = itertools.chain(head, lines)
    if head and _is_json_object(head[-1]):  # trtllm-bench's JSONL files are usually named .txt.
        yield from _JsonStream(path, lines).records()
    elif whole:
        if document := "".join(lines).strip("\n"):
            yield Record.of(f"{path}:1", [("text", document)])
    else:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield Record(f"{path}:{number}", {"text": line.removesuffix("\n")})


def _is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def _table(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    skipped, delimiter = 0, None
    for first in lines:
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE):  # Excel's
            delimiter = hint[1]
        elif first.strip(" ,;\t\n") and not first.startswith("# "):
            break
        skipped += 1
    else:
        return
    unquoted = re.sub('"[^"]*"', "", first)
    delimiter = delimiter or max("\t,;|" if _suffix(path) == ".tsv" else ",;\t|", key=unquoted.count)
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    spaced = f"{delimiter} " in unquoted
    rows = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    where = f"{path}:{skipped + 1}"
    try:
        header = next(rows)
        Record.of(where, ((name, None) for name in header if name.strip()))  # Refuses a repeated name.
        while len(header) > 1 and not header[-1].strip():  # A title's row ends in empty cells.
            header.pop()
        where = f"{path}:{skipped + rows.line_num + 1}"
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{where}: {len(row)} cells, but the header has {len(header)}; the first row must name "
                    f"the columns, and text that holds {delimiter!r} needs double quotes"
                )
            record = Record.of(where, (pair for pair in zip(header, row, strict=False) if pair[0].strip()))
            if record.fields and row != header:
                yield record
            where = f"{path}:{skipped + rows.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where}: not valid CSV ({error}); check this row's double quotes") from None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                record = Record.of(f"{path}, row {number}", row.items())
                if record.fields:
                    yield record
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from None


class _JsonStream:
    """JSON values one after another, or the elements of an array, whatever the file's name promises."""

    def __init__(self, path: Path, lines: Iterator[str]) -> None:
        self._path, self._lines = path, lines
        self._buffer, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def records(self) -> Iterator[Record]:
        while symbol := self._peek():
            if symbol == "[":
                yield from self._array()
                continue
            where, value = self._value()
            lists = [item for item in value.values() if type(item) is list] if type(value) is dict else []
            if len(lists) == len(value if lists else ()) == 1 and self._wraps(value):
                for number, item in enumerate(lists[0], start=1):
                    yield self._record(f"{where}, item {number}", item)
            else:
                yield self._record(where, value)

    def _wraps(self, value: dict[str, list[Any]]) -> bool:
        """Whether an object's one list is the data set, as in `{"data": [...]}`, and not a field."""
        ((name, items),) = value.items()
        is_chat = name.lower() in ("messages", "conversations")
        return not is_chat and bool(items) and type(items[0]) in (dict, str) and not self._peek()

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._record(*self._value())
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                raise InputError(f"{self._path}:{self._line}: not valid JSON: expected ',' or ']'")
        self._advance(self._at + 1)

    def _record(self, where: str, value: Any) -> Record:
        if not isinstance(value, dict | str):
            raise InputError(f'{where}: expected an object such as {{"prompt": "..."}}, found {value!r:.40}')
        return Record.of(where, value.items() if isinstance(value, dict) else [("text", value)])

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            Record.of(f"{self._path}:{self._line}", pairs)  # Names the repeated key.
        return value

    def _value(self) -> tuple[str, Any]:
        where = f"{self._path}:{self._line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                # The buffer holds whole lines, so a value that is only incomplete fails at its very end.
                if error.pos == len(self._buffer) and self._fill():
                    continue
                seen = f" on line {line}" if line != self._line else ""
                raise InputError(f"{where}: not valid JSON: {error.msg.removesuffix(' at')}{seen}") from None
            except RecursionError:
                raise InputError(f"{where}: this JSON value is nested too deeply") from None
            self._advance(end)
            return where, value

    def _peek(self) -> str:
        """Skip white space, and return the next character: none at the file's end."""
        while True:
            end = self._at
            while end < len(self._buffer) and self._buffer[end].isspace():
                end += 1
            self._advance(end)
            if end < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> bool:
        """Read more lines, at least doubling what is held, so that a long value is parsed in linear time."""
        pieces, size = [self._buffer[self._at :]], 0
        for line in self._lines:
            pieces.append(line)
            size += len(line)
            if size > max(len(pieces[0]), _CHUNK):
                break
        self._buffer, self._at = "".join(pieces), 0
        return len(pieces) > 1
