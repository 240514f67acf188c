"""`GuidedDecodingParams`: the form that an output must have, and that form as a grammar for llguidance."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from llmctl.recipes.errors import InputError

MAX_GRAMMAR_CHARACTERS = 2**18
"""Of a schema, a regular expression, a grammar, a list of choices, or the tools that are enforced."""
WHITESPACE = r" |\n[ \t]{0,40}"
"""What may stand between JSON's tokens. It is bounded, since a model that is stuck would pad for ever."""

Part = dict[str, Any]
"""One grammar in llguidance's list of them: a `json_schema` or a `lark_grammar`, and perhaps a `name`."""

_FORMS = ("json", "regex", "choice", "grammar", "json_object")
_OF_OBJECTS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class GuidedDecodingParams:
    """The form of an output. Give exactly one of the first five fields."""

    json: Any = None
    """A JSON schema: a dict, its text, or a Pydantic model. It is kept as a dict."""
    regex: str | None = None
    """A regular expression that the whole output matches."""
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's notation or in GBNF."""
    json_object: bool | None = None
    """Any JSON object."""
    whitespace_pattern: str | None = None
    """A regular expression for what may stand between JSON's tokens."""
    disable_any_whitespace: bool | None = None

    def __post_init__(self) -> None:
        for name in ("json_object", "disable_any_whitespace"):
            self._require(name, isinstance(getattr(self, name), bool | None), "True or False")
        for name in ("regex", "grammar", "whitespace_pattern"):
            self._require(name, isinstance(getattr(self, name), str | None), "a string")
        given = [
            name for name in _FORMS if getattr(self, name) is not None and getattr(self, name) is not False
        ]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise InputError(f"guided_decoding takes exactly one of {', '.join(_FORMS)}, not {found}")
        if self.whitespace_pattern is not None and self.disable_any_whitespace:
            raise InputError("guided_decoding takes whitespace_pattern or disable_any_whitespace, not both")
        if self._whitespace and given[0] not in ("json", "json_object"):
            raise InputError(f"guided_decoding's whitespace options are for JSON, and not for a {given[0]}")
        if self.json is not None:
            object.__setattr__(self, "json", _schema(self.json))
        if self.choice is not None:
            is_list = isinstance(self.choice, list | tuple) and len(self.choice) > 0
            self._require("choice", is_list and set(map(type, self.choice)) == {str}, "a list of strings")
            object.__setattr__(self, "choice", list(self.choice))
        for name in ("regex", "choice", "grammar", "whitespace_pattern"):
            bounded_json(getattr(self, name), f"guided_decoding's {name}")

    @classmethod
    def of(cls, given: Any) -> Self:
        """From a mapping of its fields, as JSON holds it."""
        if isinstance(given, cls):
            return given
        names = [each.name for each in fields(cls)]
        if not isinstance(given, Mapping) or not given.keys() <= set(names):
            raise InputError(
                f"guided_decoding must be a GuidedDecodingParams, or a mapping of its fields "
                f"({', '.join(names)}), not {_brief(given)}"
            )
        return cls(**given)

    def part(self) -> Part:
        if self.grammar is not None:
            return {"lark_grammar": self.grammar}
        if self.choice is not None:
            return {"lark_grammar": f"start: {' | '.join(map(literal, self.choice))}"}
        if self.regex is not None:
            return {"lark_grammar": f"start: {pattern(self.regex)}"}
        return json_part({"type": "object"} if self.json is None else self.json, **self._whitespace)

    @property
    def _whitespace(self) -> dict[str, Any]:
        if self.disable_any_whitespace or self.whitespace_pattern == "":
            return {"whitespace_flexible": False}
        return {"whitespace_pattern": self.whitespace_pattern} if self.whitespace_pattern else {}

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(
                f"guided_decoding's {name} must be {expected}, not {_brief(getattr(self, name))}"
            )


def json_part(schema: Mapping[str, Any], **options: Any) -> Part:
    """`options` are llguidance's, which a schema may also carry under `x-guidance`."""
    own = schema.get("x-guidance")
    options = {**(own if isinstance(own, Mapping) else {}), **options}
    if "whitespace_flexible" not in options:
        options.setdefault("whitespace_pattern", WHITESPACE)
    return {"json_schema": {**_closed(schema), "x-guidance": options}}


def _closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """A copy whose objects have only the properties that they list, since models make up others.

    That only narrows a schema, unless it combines several for one value. Then it is left as it is.
    """
    nodes = [copy := json.loads(json.dumps(schema))]
    for node in nodes:
        parts = [each for key in ("anyOf", "allOf", "prefixItems") for each in _items(node.get(key))]
        combines = node.keys() & {"$ref", "anyOf", "allOf", "enum", "const"} and node.keys() & _OF_OBJECTS
        if combines or "oneOf" in node or len(_items(node.get("allOf"))) > 1:
            return schema
        listed = node.get("properties")
        is_plain = isinstance(listed, dict) and node.keys().isdisjoint(("patternProperties", "minProperties"))
        if is_plain and listed and all(str(key) in listed for key in _items(node.get("required"))):
            node.setdefault("additionalProperties", False)
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            parts += _items(node.get(key))
        parts += node.get("items"), node.get("additionalProperties")
        nodes += (each for each in parts if isinstance(each, dict))
    return copy


def _items(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def literal(text: str) -> str:
    """In Lark's notation."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    r"""In Lark's notation, with `\d` for the ten ASCII digits."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, 'd')}/" if regex else '""'


def serialize(parts: Sequence[Part]) -> str:
    """The first part is the whole output. It refers to the others as `@name`."""
    return json.dumps({"grammars": parts}, ensure_ascii=False)


def bounded_json(value: Any, what: str) -> str:
    """Raises InputError unless the value is JSON data within the limit."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} can't be written as JSON in UTF-8: {error!s:.200}") from None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{what} has more than {MAX_GRAMMAR_CHARACTERS:,} characters, the limit; shorten it")
    return text


def _brief(value: Any) -> str:
    try:
        return f"{value!r:.60}"
    except (ValueError, RecursionError):
        return f"a huge {type(value).__name__}"


def _schema(given: Any) -> dict[str, Any]:
    what = "the JSON schema"
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    try:
        schema = json.loads(bounded_json(given, what))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'{what} must be an object, such as {{"type": "string"}}, not {_brief(given)}')
    bounded_json(schema, what)  # Its text may have spelled a NaN, or half a character.
    return schema
