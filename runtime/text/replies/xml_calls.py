"""Qwen 3.5's calls: `<function=f>`, then `<parameter=key>` with a line or more for each argument.

Strings stand bare, so only the tool's schema tells the number 7 from the text 7.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from llmctl.runtime.text.guided import literal
from llmctl.runtime.text.replies.lark import ANY_TEXT, Lark, either
from llmctl.runtime.text.replies.notation import Calls, Notation, from_text, to_json
from llmctl.runtime.text.replies.schema_rules import SchemaRules, alternatives, resolve, types_of
from llmctl.runtime.text.replies.stream import Reading
from llmctl.runtime.text.replies.tools import Schema, Tool

END = "\n</parameter>"
_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


class XmlParameters(Notation):
    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        stream, ends = calls.stream, (END, END.strip())
        yield from stream.skip_space()
        if not (yield from stream.take("<function=")):
            return
        name, stop = yield from stream.before(">", "\n")
        if stop != ">" or not name:
            return
        sink, tool, comma = calls.start(name), calls.tools.get(name), ""
        sink("{")
        while (
            stop := (yield from stream.before("<parameter=", "</function>", calls.closer))[1]
        ) == "<parameter=":
            key = calls.plain((yield from stream.before(">"))[0])
            yield from stream.take("\n")
            sink(f"{comma}{to_json(key)}: ")
            kinds, comma = _kinds(tool, key), ", "
            if kinds == {"string"}:
                yield from calls.copy_string(ends, sink)
                continue
            text, stop = yield from stream.before(*ends)
            if stop:
                value = from_text(text := calls.plain(text))
                kind = _TYPE_OF.get(type(value), "null")
                sink(to_json(text if "string" in kinds and kind not in kinds - {"string"} else value))
        if stop:
            sink("}")

    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        calls = (f"{literal(f'<function={tool.name}>')} {_Rules(lark, tool).arguments()}" for tool in tools)
        return either(calls) + " " + literal("\n</function>")


class _Rules(SchemaRules):
    """A value's rule takes in the end of its parameter."""

    def arguments(self) -> str:
        root = resolve(self.root["$ref"], self.root) if "$ref" in self.root else self.root
        rules = []
        for key, schema, required in self.members(root):
            start = literal(f"\n<parameter={key}>\n")
            rules.append(f"({start} {self.value(schema)}){'' if required else '?'}")
        if not rules and (others := root.get("additionalProperties", True)) is not False:
            return rf"(/\n<parameter=[A-Za-z_][A-Za-z0-9_]*>\n/ {self.value(others)})*"
        return " ".join(rules)

    def string(self, text: str) -> str:
        if text == ANY_TEXT:
            return self.lark.through(END.strip())
        return self.lark.through(END, self.lark.terminal(rf"{text} & ~/(?s:.*)<\/parameter>(?s:.*)/"))

    def constant(self, value: Any) -> str:
        return literal((value if isinstance(value, str) else to_json(value)) + END)

    def scalar(self, schema: Schema) -> str:
        return f"{super().scalar(schema)} {literal(END)}"

    def container(self, kind: str, schema: Schema) -> str:
        defined: Schema = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return f"{self.lark.json({**schema, **defined, 'type': kind}, self.tool)} {literal(END)}"


def _kinds(tool: Tool | None, key: str) -> set[str]:
    """The types that an argument may have. None are known if its schema is missing or makes no sense."""
    kinds: set[str] = set()
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
        root = tool.parameters if tool else {}
        own = resolve(root["$ref"], root) if "$ref" in root else root
        schemas, followed = [own.get("properties", {}).get(key) or own["additionalProperties"]], set()
        for schema in schemas:
            if "$ref" in schema and schema["$ref"] not in followed:
                followed.add(schema["$ref"])
                schemas.append(resolve(schema["$ref"], root))
            schemas += alternatives(schema)
            values = [schema["const"]] if "const" in schema else schema.get("enum", ())
            kinds |= {_TYPE_OF.get(type(value), "null") for value in values}
            kinds |= {"number" if kind == "integer" else kind for kind in types_of(schema)}
    return kinds
