"""Gemma 4's calls: `call:f{key:<|"|>text<|"|>,n:7}`. Keys stand bare, and a token quotes raw strings."""

from collections.abc import Sequence
from typing import Any

from llmctl.runtime.text.guided import literal
from llmctl.runtime.text.replies.json_calls import copy_json
from llmctl.runtime.text.replies.lark import Lark, either
from llmctl.runtime.text.replies.notation import Calls, Notation, from_text, to_json
from llmctl.runtime.text.replies.schema_rules import KEYWORDS, SchemaRules, counts
from llmctl.runtime.text.replies.stream import Reading
from llmctl.runtime.text.replies.tools import Schema, Tool

QUOTE = '<|"|>'


class GemmaFields(Notation):
    markers = (QUOTE,)

    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        stream, quote = calls.stream, calls.signed(QUOTE)
        if not (yield from stream.take("call:")):
            return
        name, stop = yield from stream.before("{", calls.closer)
        if stop != "{" or not name.strip():
            return
        sink, depth = calls.start(name.strip()), 1
        sink("{")
        while depth:
            bare, stop = yield from stream.before(quote, '"', *"{}[],:", calls.closer)
            if stop in ("", calls.closer):
                return
            if bare := calls.plain(bare).strip():
                sink(to_json(bare if stop == ":" else from_text(bare)))
            if stop == quote:
                yield from calls.copy_string((quote,), sink)
            elif stop == '"':  # The model has slipped into JSON.
                stream.at -= 1
                yield from copy_json(calls, sink)
            else:
                sink(f"{stop} " if stop in ",:" else stop)
                depth += (stop in "{[") - (stop in "}]")

    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        return either(f"{literal(f'call:{tool.name}')} {_Rules(lark, tool).arguments()}" for tool in tools)


class _Rules(SchemaRules):
    def arguments(self) -> str:
        return self.value(self.root)

    def string(self, text: str) -> str:
        return f"{self.lark.text(QUOTE)} {text} {self.lark.text(QUOTE)}"

    def constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self.string(literal(value))
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self.constant, value)) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self._key(key)} {self.constant(each)}" for key, each in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return literal(to_json(value))

    def container(self, kind: str, schema: Schema) -> str:
        return f'"[" {self._items(schema)} "]"' if kind == "array" else f'"{{" {self._fields(schema)} "}}"'

    def _items(self, schema: Schema) -> str:
        self.require_only(schema, KEYWORDS["array"], "items", "minItems", "maxItems")
        item, least, most = self.value(schema.get("items")), schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return ""
        item = self.lark.rule(item)
        rest = "" if most == 1 else f'("," {item}){counts(max(least - 1, 0), most and most - 1)}'
        return f"({item} {rest}){'' if least else '?'}"

    def _fields(self, schema: Schema) -> str:
        """In alphabetical order, which is how the model has learned them."""
        members = sorted(self.members(schema), key=lambda member: member[0].lower())
        if not members and (others := schema.get("additionalProperties", True)) is not False:
            field = self.lark.rule(f"/[A-Za-z_][A-Za-z0-9_]*:/ {self.value(others)}")
            return f'({field} ("," {field})*)?'
        first = later = '""'  # The fields from here on, without and with one before them.
        for key, own, required in reversed(members):
            field = self.lark.rule(f"{self._key(key)} {self.value(own)}")
            first = self.lark.rule(f"{field} {later}" + ("" if required else f" | {first}"))
            later = self.lark.rule(f'("," {field}){"" if required else "?"} {later}')
        return first

    def _key(self, key: str) -> str:
        is_bare = key == key.strip() != "" and set(key).isdisjoint('"{}[],:')
        return literal(f"{key}:") if is_bare else f'{self.constant(key)} ":"'
