"""Calls whose arguments are JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmctl.runtime.text.guided import literal
from llmctl.runtime.text.replies.lark import SPACE, Lark, either
from llmctl.runtime.text.replies.notation import Calls, Notation, from_text
from llmctl.runtime.text.replies.stream import Reading, Sink
from llmctl.runtime.text.replies.tools import Tool


@dataclass(frozen=True)
class JsonObjects(Notation):
    """`{"name": "f", "arguments": {...}}`, or a list of them. Either is read, with keys in any order."""

    listed: bool = False
    key: str = "arguments"

    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        stream = calls.stream
        yield from stream.skip_space()
        in_list = yield from stream.take("[")
        while True:
            before, count = stream.at, calls.count
            yield from stream.skip_space()
            yield from stream.take(",", ";")
            yield from stream.skip_space()
            if (yield from stream.take("{")):
                yield from _read_call(calls, marked)
            if calls.count == count:
                stream.at = before
                break
        if in_list:
            yield from stream.skip_space()
            yield from stream.take("]")

    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        call = lark.rule(either(self._call(lark, tool) for tool in tools))
        more = f'("," {SPACE} {call})*' if several else ""
        return f'{SPACE} "[" {call} {more} "]"' if self.listed else call

    def _call(self, lark: Lark, tool: Tool) -> str:
        arguments = {"$id": "json-schema:///arguments", **tool.arguments()}  # What its `$ref`s start from.
        properties = {"name": {"const": tool.name}, self.key: arguments}
        schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
        return lark.json({"type": "object", **schema}, tool)


class NameThenJson(Notation):
    """Mistral's `f[ARGS]{...}`. Some models put an id of their own before `[ARGS]`."""

    markers = ("[ARGS]", "[CALL_ID]")

    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        arguments, call_id = map(calls.signed, self.markers)
        name, stop = yield from calls.stream.before(arguments, call_id, "{")
        if stop == call_id:
            _, stop = yield from calls.stream.before(arguments, "{")
        if stop and len(name.split()) == 1:
            calls.stream.at -= stop == "{"
            yield from copy_json(calls, calls.start(name.strip()))

    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        between = lark.text("[ARGS]")
        return either(f"{literal(tool.name)} {between} {lark.json(tool.arguments(), tool)}" for tool in tools)


def copy_json(calls: Calls, sink: Sink) -> Reading[None]:
    """One value, as it is written. It is not checked: only its end is looked for."""
    stream, depth = calls.stream, 0
    yield from stream.skip_space()
    if (yield from stream.peek()) not in '{["':
        stop = yield from stream.until((",", "}", calls.closer), sink)
        stream.at -= len(stop)
        return
    while stop := (yield from stream.until(('"', "{", "}", "[", "]", calls.closer), sink)):
        if stop == calls.closer:  # The model has left a bracket open.
            stream.at -= len(stop)
            return
        sink(stop)
        if stop == '"':
            yield from _copy_rest_of_string(calls, sink)
        depth += (stop in "{[") - (stop in "}]")
        if not depth:
            return


def _copy_rest_of_string(calls: Calls, sink: Sink) -> Reading[None]:
    while stop := (yield from calls.stream.until(('"', '\\"', "\\\\"), sink)):
        sink(stop)
        if stop == '"':
            return


def read_json(calls: Calls) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_json(calls, pieces.append)
    return calls.plain("".join(pieces))


def _read_call(calls: Calls, marked: bool) -> Reading[None]:
    """After its opening brace. JSON that no marker precedes is a call only if it names one of the tools."""
    stream, name, arguments, started = calls.stream, None, "{}", False
    while True:
        yield from stream.skip_space()
        if (yield from stream.peek()) != '"':
            break
        key = from_text((yield from read_json(calls)))
        yield from stream.skip_space()
        if not (yield from stream.take(":")):
            break
        yield from stream.skip_space()
        is_arguments = key in ("arguments", "parameters") and not started
        if not (is_arguments or marked or started or key in ("name", "type", "id")):
            return
        if is_arguments and name and (yield from stream.peek()) == "{":
            started = True
            yield from copy_json(calls, calls.start(name))
        else:
            text = yield from read_json(calls)
            value = from_text(text)
            if is_arguments:  # Some models write them as a string.
                arguments = "{}" if value is None else value if isinstance(value, str) else text
            elif key == "name" and not started:
                if not (isinstance(value, str) and text.endswith('"') and (marked or value in calls.tools)):
                    return
                name = value
        yield from stream.skip_space()
        yield from stream.take(",")
    if (yield from stream.take("}")) and name and not started:
        calls.start(name)(arguments)
