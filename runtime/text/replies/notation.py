"""What a way of writing calls must provide, and what it has at hand while it reads one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from llmctl.runtime.text.message import AssistantMessage, Function, ToolCall
from llmctl.runtime.text.replies.lark import Lark
from llmctl.runtime.text.replies.markers import Markers
from llmctl.runtime.text.replies.stream import Reading, Sink, Stream
from llmctl.runtime.text.replies.tools import Tool, ToolUse


class Calls:
    """A reply's stream, and the calls found in it."""

    def __init__(
        self, message: AssistantMessage, use: ToolUse, markers: Markers, shown: Mapping[int, str], closer: str
    ) -> None:
        self.stream, self.tools, self.signed, self.closer = Stream(), use.tools, markers.signed, closer
        self._message, self._parallel, self._shown = message, use.parallel, shown
        self.count = 0

    def plain(self, text: str) -> str:
        """With the signs of markers as the output's text has them."""
        return text.translate(self._shown)

    def start(self, name: str) -> Sink:
        """Announce a call, which can't be taken back. Its arguments go to the sink, as JSON text."""
        function = Function(self.plain(name))
        if self._parallel or not self.count:
            self._message.tool_calls.append(ToolCall(function))
        self.count += 1

        def add(text: str) -> None:
            function.arguments += self.plain(text)

        return add

    def copy_string(self, stops: tuple[str, ...], sink: Sink) -> Reading[None]:
        """Raw text up to a stop, as a JSON string."""
        sink('"')
        if (yield from self.stream.until(stops, lambda text: sink(to_json(self.plain(text))[1:-1]))):
            sink('"')


class Notation(ABC):
    """How a call's name and arguments are written, after the marker that opens it."""

    markers: tuple[str, ...] = ()

    @abstractmethod
    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        """Read what follows one opener. If that starts no call, the text counts as content."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        """What may follow one opener. `several` matters where that is a list."""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_text(text: str) -> Any:
    """The value that a text spells in JSON, or as Python's True, False or None; else the text itself."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        to_json(value).encode()
    except (ValueError, RecursionError):
        return text
    return value
