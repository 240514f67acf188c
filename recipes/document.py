"""YAML as people save it, read into plain values that remember their lines."""

import io
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning
from ruamel.yaml.reader import ReaderError

from llmctl.recipes.encoding import NOT_TEXT, encoding_of

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000
"""Counted with every alias expanded."""
MAX_NUMBER_LENGTH = 100
"""A longer one stays text, which a key that takes a number refuses by its name."""

Key = tuple[str | int, ...]


@dataclass(frozen=True, order=True)
class Place:
    """A line of a file, or a flag."""

    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


@dataclass
class Document:
    source: str
    value: Any = None
    folder: Path = field(default_factory=Path)
    """What its paths are relative to."""
    lines: dict[Key, int] = field(default_factory=dict)
    problems: list[tuple[Place, str]] = field(default_factory=list)
    readable: bool = True

    def complain(self, line: int, message: str) -> None:
        self.problems.append((Place(self.source, line), message))


class _UnreadableError(Exception):
    """Its arguments are the line and the message."""


def read_document(path: Path) -> Document:
    document = Document(str(path), folder=path.parent)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise _UnreadableError(0, f"larger than {MAX_BYTES // 1024} KiB, the limit for a recipe")
        _parse(document, _decode(raw))
    except OSError as error:
        document.complain(0, f"{error.strerror}; name a YAML file")
        document.readable = False
    except _UnreadableError as error:
        document.complain(*error.args)
        document.readable = False
    return document


def parse_value(source: str, text: str) -> Document:
    """One value, as a flag gives it."""
    document = Document(source, text)
    if not text.lstrip().startswith(("[", "{", '"', "'")):
        document.value = scalar(text.strip())
        return document
    try:
        _parse(document, text)
    except _UnreadableError as error:
        document.complain(*error.args)
        document.readable = False
    document.lines = {}
    document.problems = [(Place(source), message) for _, message in document.problems]
    return document


def to_yaml(values: dict[str, Any]) -> str:
    """Text that `read_document` reads as these values, with the keys in their order."""
    writer, text = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.allow_unicode, writer.width = False, False, MAX_BYTES
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(values, text)
    return text.getvalue()


def _yaml() -> yaml.YAML:
    """Gives nodes with their lines. Loading values instead would stop at the first duplicate key."""
    return yaml.YAML(typ="base", pure=True)


def _decode(raw: bytes) -> str:
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding_of(raw)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _UnreadableError(line, NOT_TEXT) from None


def _parse(document: Document, text: str) -> None:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if re.match(r" *\t\s*[^\s#]", line):
            document.complain(number, "indented with a tab, which YAML forbids; indent with spaces")
        if re.match(r"[^#'\"]*\xa0", line):  # Text copied from a web page has these.
            document.complain(number, "holds a no-break space; retype it as a plain space")
            lines[number - 1] = line.replace("\xa0", " ")
    # Elsewhere a tab is plain white space, which the parser stumbles over.
    text = "\n".join(lines).replace("\t", "  ")
    try:
        _check_nesting(text)
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):  # The last one counts.
            root = _yaml().compose(text)
    except MarkedYAMLError as error:
        start = ("scanning" in (error.context or "") and error.context_mark) or error.problem_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        remedy = "write `key: value`, with the keys of a section indented alike"
        raise _UnreadableError(
            start.line + 1 if start else 0, f"not valid YAML ({cause}); {remedy}"
        ) from None
    except ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise _UnreadableError(line_number, "holds a control character; remove it") from None
    except (AssertionError, ValueError, OverflowError):  # Its answer to `%YAML 1.9`, or to `"\UFFFFFFFF"`.
        raise _UnreadableError(0, "holds a %YAML line or an escape that is not valid; remove it") from None
    document.value = _Converter(document).convert(root, ()) if root else None


def _check_nesting(text: str) -> None:
    """Done on the stream of events, since composing them recurses."""
    depth = 0
    for count, event in enumerate(_yaml().parse(text)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        line = event.start_mark.line + 1 if event.start_mark else 0
        _check_limits(line, depth, count // 3)
        if getattr(event, "tag", None):
            raise _UnreadableError(line, "YAML tags (`!...`) are not allowed; remove it")


def _check_limits(line: int, depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise _UnreadableError(line, f"nested more than {MAX_DEPTH} deep, the limit for a recipe")
    if values > MAX_VALUES:
        raise _UnreadableError(line, f"more than {MAX_VALUES} values with aliases expanded, a recipe's limit")


class _Converter:
    def __init__(self, document: Document) -> None:
        self._document, self._count = document, 0

    def convert(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self._count += 1
        _check_limits(node.start_mark.line + 1, depth, self._count)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name, line = name_node.value, name_node.start_mark.line + 1
            if not isinstance(name, str):
                self._document.complain(line, "a key must be a plain word")
            elif name == "<<":
                bases = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for base in reversed(bases):
                    if not isinstance(base, yaml.MappingNode):
                        raise _UnreadableError(line, "`<<` takes the alias of a section")
                    values |= self.convert(base, key, depth + 1)
            elif name in lines:
                self._document.complain(line, f"duplicate key {name!r}, also on line {lines[name]}; keep one")
            else:
                lines[name] = self._document.lines[(*key, name)] = line
                values[name] = self.convert(value_node, (*key, name), depth + 1)
        return values


def scalar(text: str) -> Any:
    """YAML 1.2's reading, in which 1e-1 is a number and 010 is ten."""
    words = {"": None, "~": None, "null": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if len(text) <= MAX_NUMBER_LENGTH and re.fullmatch(
        r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", text
    ):
        return float(text)
    return text
