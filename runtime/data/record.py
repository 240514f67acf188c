"""One record of a data file, the limits on its size, and reading its fields."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llmctl.recipes.errors import InputError

T = TypeVar("T")

MAX_CHARACTERS = 2**25
MAX_VALUES = 2**21
"""The most numbers, strings, lists and objects in one record."""
MAX_PROBLEMS = 20


def too_large(where: str, limit: str = f"{MAX_CHARACTERS:,} characters") -> InputError:
    return InputError(f"{where}: this record has more than {limit}, the limit; split it into shorter ones")


@dataclass(frozen=True, slots=True)
class Record:
    """One line, row or element. A line of plain text, or a bare JSON string, is the field `text`."""

    where: str
    """The file and line, to begin an error message with."""
    fields: dict[str, Any]
    """By name in lower case. Nulls and blank strings are left out."""
    blank: dict[str, Any] = field(default_factory=dict)
    """Those."""
    is_row: bool = False
    """It is from a CSV file, where numbers and lists are text too."""

    @classmethod
    def of(cls, where: str, pairs: Iterable[tuple[str, Any]], *, is_row: bool = False) -> "Record":
        fields = {}
        for name, value in pairs:
            key = re.sub(r"[\s-]+", "_", name.strip().lower())
            if key in fields:
                raise InputError(f"{where}: the field {key!r} appears twice; keep one")
            fields[key] = value
        blank = {key: value for key, value in fields.items() if _blank(value)}
        return cls(where, {key: value for key, value in fields.items() if key not in blank}, blank, is_row)

    def find(self, *names: str) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if name in self.fields), None)

    def require(self, *names: str) -> str:
        name = self.find(*names)
        if name is None:
            if empty := self.blank.keys() & names:
                raise InputError(f"{self.where}: {min(empty)} is empty; fill it in, or remove the record")
            found = ", ".join(f"{name!r:.40}" for name in itertools.islice(self.fields, 20)) or "nothing"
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
            cell = value.strip().removeprefix("[").removesuffix("]")
            value = cell.replace(",", " ").split(maxsplit=MAX_VALUES)
            if len(value) > MAX_VALUES:
                raise too_large(self.where, f"{MAX_VALUES:,} values")
        ids = [item if type(item) is int else _whole(item) for item in value] if type(value) is list else []
        valid = [item for item in ids if item is not None and item >= 0]
        if not valid or len(valid) < len(ids):
            raise self._wrong(name, "a list of one or more token ids")
        return valid

    def structure(self, name: str) -> Any:
        """A list or an object, which tables and some data sets hold as JSON text."""
        value = self.fields[name]
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise self._wrong(name, "a JSON list or object") from None

    def _wrong(self, name: str, expected: str) -> InputError:
        return InputError(f"{self.where}: {name} must be {expected}, not {self.fields[name]!r:.60}")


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


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Put a record's place before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # How pandas writes a missing value.
    return value is None or (isinstance(value, str) and not value.strip())


def _whole(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() and not isinstance(value, bool) else None
