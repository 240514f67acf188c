"""Records out of JSON: values one after another, or the elements of an array, whatever the file's name."""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal, DecimalException
from pathlib import Path
from typing import Any

import ijson

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.layouts import RECORD_FIELDS
from llmctl.runtime.data.lines import Lines
from llmctl.runtime.data.record import MAX_CHARACTERS, MAX_VALUES, Record, too_large

MAX_DEPTH = 100
_CHUNK = 2**20

_STRING_OR_ODD_NUMBER = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|\b(NaN|Infinity)\b|(?<!\d)\d{1000}')
_MANY_DIGITS = re.compile(r"\d(?<!\d\d)\d{999}")
_LONE_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|\\u(d[89a-f][0-9a-f]{2})", re.IGNORECASE)
_MARK = "\ufdd0"
"""A noncharacter. It carries half of a surrogate pair through the parser, so that its record can be named."""


def read_json_records(path: Path, lines: Lines) -> Iterator[Record]:
    parser = _Parser(path, lines)
    try:
        yield from parser.records()
    except ijson.JSONError as error:
        if parser.source.is_blank:
            return
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise parser.problem(f"not valid JSON: {cause.splitlines()[0].split(': ')[-1].rstrip('.')}") from None
    except DecimalException:
        raise parser.problem("a number has too many digits") from None


class _Source:
    """What ijson reads: never more than a line at a time, so that each event has a line number."""

    def __init__(self, path: Path, lines: Lines) -> None:
        self.size, self.is_blank, self.has_marks = 0, True, False
        self.record_line: int | None = None
        self.record_start = 0
        self._path, self._lines, self._chunks = path, lines, self._read_chunks()

    def read(self, size: int) -> bytes:
        if self.size - self.record_start > MAX_CHARACTERS:
            raise too_large(f"{self._path}:{self.record_line or self._lines.number}")
        return next(self._chunks, b"") if size else b""

    def _read_chunks(self) -> Iterator[bytes]:
        rest, in_string = "", False
        while piece := rest + (new := self._lines.read()):
            rest, is_cut = "", len(new) > MAX_CHARACTERS and not new.endswith("\n")
            if is_cut and (end := piece.rfind(",", -_CHUNK)) > 0:  # No escape or number holds a comma.
                piece, rest = piece[:end], piece[end:]
            self.is_blank &= piece.isspace()
            piece = self._mended('"' * in_string + piece)[in_string:]
            if is_cut or in_string:
                in_string ^= piece.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1
            for start in range(0, len(piece), _CHUNK):
                chunk = piece[start : start + _CHUNK]
                self.size += len(chunk)
                yield chunk.encode()

    def _mended(self, text: str) -> str:
        """Python's `json` writes three things that ijson mishandles.

        It refuses NaN and Infinity, turns half of a surrogate pair into "?", and corrupts its own state on
        an integer with more digits than Python converts.
        """
        if "NaN" in text or "Infinity" in text or _MANY_DIGITS.search(text):
            text = _STRING_OR_ODD_NUMBER.sub(self._mended_number, text)
        if "\\ud" in text or "\\uD" in text:
            text = _LONE_SURROGATE.sub(lambda match: _MARK + match[1] if match[1] else match[0], text)
            self.has_marks |= _MARK in text
        return text

    def _mended_number(self, match: re.Match[str]) -> str:
        if not match.lastindex:
            raise InputError(f"{self._path}:{self._lines.number}: a number has too many digits")
        return match[1] or {"NaN": "null", "Infinity": "1e999"}[match[2]]


class _Parser:
    def __init__(self, path: Path, lines: Lines) -> None:
        self.source = _Source(path, lines)
        self._path, self._lines = path, lines
        self._events: Iterator[tuple[str, Any]] = ijson.basic_parse(
            self.source, multiple_values=True, buf_size=4 * _CHUNK
        )
        self._num_values = self._most_values = 0

    def records(self) -> Iterator[Record]:
        is_first = True
        while event := next(self._events, None):
            if event[0] == "start_array":
                yield from itertools.starmap(_record, self._elements())
            elif event[0] == "start_map" and is_first:
                yield from self._first_object()
            else:
                yield _record(self._start(), self._finish(self._value(*event)))
            is_first = False

    def problem(self, cause: str) -> InputError:
        first, now = self.source.record_line or self._lines.number, self._lines.number
        return InputError(f"{self._path}:{first}: {cause}" + (f" on line {now}" if now != first else ""))

    def _first_object(self) -> Iterator[Record]:
        """A file's only object may just wrap the records, as in `{"data": [...]}`."""
        where = self._start()
        kinds, values = zip(*self._peek(3), strict=True)
        wraps = kinds[1:] in (("start_array", "start_map"), ("start_array", "string"))
        if not wraps or values[0].lower() in RECORD_FIELDS:
            yield _record(where, self._finish(self._object({}, 1)))
            return
        next(self._events), next(self._events)
        elements, held = self._elements(), []
        for element in elements:
            held.append(element)
            if self.source.size > MAX_CHARACTERS or self._num_values > MAX_VALUES:  # Too much for one record.
                yield from itertools.starmap(_record, itertools.chain(held, elements))
                if next(self._events)[0] != "end_map":
                    raise too_large(where)
                return
        self._start()
        whole = self._finish(self._object({values[0]: [value for _, value in held]}, 1))
        yield from itertools.starmap(
            _record, held if len(whole) == 1 and not self._peek(1) else [(where, whole)]
        )

    def _peek(self, count: int) -> list[tuple[str, Any]]:
        """The next events, up to the end of an object."""
        ahead = []
        for event in itertools.islice(self._events, count):
            ahead.append(event)
            if event[0] == "end_map":
                break
        self._events = itertools.chain(ahead, self._events)
        return ahead

    def _elements(self) -> Iterator[tuple[str, Any]]:
        opening_line = self._lines.number
        for number, event in enumerate(self._events, 1):
            if event[0] == "end_array":
                return
            where = self._start() + (f", item {number}" if self._lines.number == opening_line else "")
            yield where, self._finish(self._value(*event))

    def _start(self) -> str:
        self.source.record_line, self._most_values = self._lines.number, self._num_values + MAX_VALUES
        return f"{self._path}:{self._lines.number}"

    def _finish(self, value: Any) -> Any:
        self.source.record_line, self.source.record_start = None, self.source.size
        return value

    def _value(self, kind: str, value: Any, depth: int = 0) -> Any:
        self._num_values += 1
        if self._num_values > self._most_values:
            raise too_large(f"{self._path}:{self.source.record_line}", f"{MAX_VALUES:,} values")
        if kind == "number":
            return float(value) if type(value) is Decimal else value
        if kind == "string" and self.source.has_marks:
            return re.sub(f"{_MARK}([dD][0-9a-fA-F]{{3}})", lambda match: chr(int(match[1], 16)), value)
        if depth > MAX_DEPTH:
            raise self.problem(f"this JSON value is nested too deeply, beyond {MAX_DEPTH} levels")
        if kind == "start_array":
            events = itertools.takewhile(("end_array", None).__ne__, self._events)
            return [self._value(kind, item, depth + 1) for kind, item in events]
        return self._object({}, depth + 1) if kind == "start_map" else value

    def _object(self, found: dict[str, Any], depth: int) -> dict[str, Any]:
        for _, key in itertools.takewhile(("end_map", None).__ne__, self._events):
            if key in found:
                raise InputError(
                    f"{self._path}:{self._lines.number}: the field {key!r:.60} appears twice; keep one"
                )
            found[key] = self._value(*next(self._events), depth)
        return found


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict | str):
        raise InputError(f'{where}: expected an object such as {{"prompt": "..."}}, found {value!r:.40}')
    return Record.of(where, value.items() if isinstance(value, dict) else [("text", value)])
