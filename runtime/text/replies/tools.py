"""The tools of a request, and which of them the reply must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llmctl.recipes.errors import InputError

Schema = dict[str, Any]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_SHAPE = '{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}'
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": NAME}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool

    def arguments(self) -> Schema:
        """The schema to enforce. With no parameters, or an empty list of them, a function takes none."""
        schema = {"type": "object", **(self.parameters or {"properties": {}})}
        takes_none = schema.get("properties") == {} and not schema.get("required")
        return {"additionalProperties": False, **schema} if takes_none else schema


@dataclass(frozen=True)
class ToolUse:
    tools: dict[str, Tool]
    """Those that may be called, by name."""
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, described: Sequence[Mapping[str, Any]], choice: Any, parallel: Any) -> Self:
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        if not isinstance(parallel, bool | None):
            raise InputError(f"parallel_tool_calls must be true or false, not {parallel!r:.60}")
        # Without a choice, a tool may have any shape that its template understands.
        found = (_tool(number, each, checked=choice is not None) for number, each in enumerate(described, 1))
        tools = {tool.name: tool for tool in found if tool}
        if choice in (None, "auto", "none"):
            return cls({} if choice == "none" else tools, False, parallel is not False)
        function = choice.get("function") if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if choice != "required" and not isinstance(name, str):
            raise InputError(f"tool_choice must be {_CHOICES}, not {choice!r:.60}")
        if not tools:
            raise InputError("tool_choice asks for a call, but there are no tools; give some")
        if name is None:
            return cls(tools, True, parallel is not False)
        if name not in tools:
            raise InputError(f"tool_choice names {name!r:.60}, but the tools are {', '.join(tools):.200}")
        return cls({name: tools[name]}, True, False)

    @property
    def needs_grammar(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools.values())


def _tool(number: int, described: Mapping[str, Any], *, checked: bool) -> Tool | None:
    function = described.get("function", described)
    function = function if isinstance(function, Mapping) else {}
    name, parameters = function.get("name"), function.get("parameters") or {}
    if isinstance(name, str) and _NAME.fullmatch(name) and isinstance(parameters, dict):
        return Tool(name, parameters, function.get("strict") is True)
    if checked:
        raise InputError(
            f"tool {number} must be {_SHAPE}, with a name of up to 128 letters, digits and _.:/-"
        )
    return None
