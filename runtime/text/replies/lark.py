"""Putting a grammar together, rule by rule."""

import json
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.guided import MAX_GRAMMAR_CHARACTERS, Part, json_part, serialize
from llmctl.runtime.text.replies.markers import Markers
from llmctl.runtime.text.replies.tools import Schema, Tool

ANY_TEXT = "/(?s:.*)/"
"""It holds no control token."""
SPACE = r"/[ \n]{1,2}/?"


class Lark:
    """Its methods return expressions in Lark's notation."""

    def __init__(self, markers: Markers) -> None:
        self.markers, self.text = markers, markers.lark
        self._rules: dict[str, str] = {}
        self._parts: dict[str, Part] = {}
        self._room = 8 * MAX_GRAMMAR_CHARACTERS

    def rule(self, body: str = "", options: str = "") -> str:
        """A new rule. One that refers to itself gets its body later, from `define`."""
        name = f"r{len(self._rules)}"
        self.define(name, body, options)
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        self._rules[name] = f"{name}{options}: {body}"

    def terminal(self, body: str) -> str:
        """One regular expression, which may be made of several."""
        name = f"T{len(self._rules)}"
        self.define(name, body)
        return name

    def through(self, end: str, text: str = ANY_TEXT) -> str:
        """Text up to the first `end`, and that."""
        whole = f"{text} {self.text(end)}"
        return self.rule(whole, "[lazy]") if self.markers.is_plain(end) else whole

    def part(self, part: Part) -> str:
        key = json.dumps(part)
        self._room -= len(key)
        if self._room < 0:  # Each parameter's schema repeats the definitions.
            raise InputError("the tools' schemas make too large a grammar; simplify them")
        return "@" + self._parts.setdefault(key, {**part, "name": f"p{len(self._parts)}"})["name"]

    def json(self, schema: Schema, tool: Tool, **options: Any) -> str:
        """Only a strict tool is refused for a keyword that can't be enforced."""
        return self.part(json_part(schema, lenient=not tool.strict, **options))

    def serialize(self, start: str) -> str:
        rules = "\n".join([f"start: {start}", *self._rules.values()])
        return serialize([{"lark_grammar": rules}, *self._parts.values()])


def either(options: Any) -> str:
    return f"({' | '.join(options)})"
