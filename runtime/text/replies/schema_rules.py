"""A JSON schema as rules for a notation that is not JSON, which llguidance therefore can't derive itself."""

from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import unquote

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.guided import pattern
from llmctl.runtime.text.replies.lark import ANY_TEXT, Lark, either
from llmctl.runtime.text.replies.tools import Schema, Tool

TYPES = ("string", "number", "boolean", "null", "array", "object")
KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
    "any": {"$ref", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if"},
}
"""Those that constrain a value, by its type."""
_CONSTRAINTS = set().union(*KEYWORDS.values())


class SchemaRules(ABC):
    """For one tool."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self.lark, self.tool, self.root = lark, tool, tool.arguments()
        self._references: dict[str, str] = {}

    @abstractmethod
    def string(self, text: str) -> str:
        """A string whose characters match this terminal."""

    @abstractmethod
    def constant(self, value: Any) -> str: ...

    @abstractmethod
    def container(self, kind: str, schema: Schema) -> str:
        """An array or an object."""

    def scalar(self, schema: Schema) -> str:
        return self.lark.json(schema, self.tool, whitespace_flexible=False)

    def value(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if "$ref" in schema or not schema.keys() & {"type", *_CONSTRAINTS}:
            self.require_only(schema, _CONSTRAINTS, "$ref")
            return self._referred(schema.get("$ref", ""))
        if "const" in schema or "enum" in schema:
            self.require_only(schema, _CONSTRAINTS, "const", "enum")
            return either(map(self.constant, [schema["const"]] if "const" in schema else schema["enum"]))
        if options := alternatives(schema):
            self.require_only(schema, _CONSTRAINTS, "anyOf")
            return either(map(self.value, options))
        self.require_only(schema, KEYWORDS["any"])
        return self.lark.rule(either(self._typed(kind, schema) for kind in types_of(schema) or TYPES))

    def members(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """An object's keys, each with its schema and whether it is required."""
        self.require_only(schema, KEYWORDS["object"] | KEYWORDS["any"], *_PLAIN_OBJECT)
        required = dict.fromkeys(schema.get("required", ()), schema.get("additionalProperties"))
        listed = schema.get("properties", {})
        listed = listed | {key: own for key, own in required.items() if key not in listed}
        return [(key, own, key in required) for key, own in listed.items() if own is not False]

    def require_only(self, schema: Schema, among: set[str], *enforced: str) -> None:
        if self.tool.strict and (others := (schema.keys() & among).difference(enforced)):
            raise InputError(
                f"the tool {self.tool.name} is strict, but its {min(others)} can't be enforced there in this "
                "model's notation for calls; remove one or the other"
            )

    def _referred(self, reference: str) -> str:
        """Without a reference, any value."""
        if reference not in self._references:
            name = self._references[reference] = self.lark.rule()
            target = resolve(reference, self.root) if reference else {"type": list(TYPES)}
            self.lark.define(name, self.value(target))
        return self._references[reference]

    def _typed(self, kind: str, schema: Schema) -> str:
        if kind in ("array", "object"):
            return self.container(kind, schema)
        if kind != "string":
            return self.scalar(
                {"type": kind} | {key: schema[key] for key in schema if key in KEYWORDS["number"]}
            )
        self.require_only(schema, KEYWORDS["string"], "minLength", "maxLength", "pattern")
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.){counts(schema.get('minLength', 0), schema.get('maxLength'))}/")
        if regex := schema.get("pattern"):  # Unless it is anchored, it may match anywhere.
            start, end = regex.startswith("^"), regex.endswith("$") and not regex.endswith(r"\$")
            inner = f"(?:{regex[start : len(regex) - end]})"
            conditions.append(pattern("(?s:.*)" * (not start) + inner + "(?s:.*)" * (not end)))
        return self.string(self.lark.terminal(" & ".join(conditions)) if conditions else ANY_TEXT)


_PLAIN_OBJECT = ("properties", "required", "additionalProperties")


def counts(least: int, most: int | None) -> str:
    return f"{{{int(least)},{'' if most is None else int(most)}}}"


def types_of(schema: Schema) -> list[str]:
    """`transformers` marks an optional argument as `nullable`."""
    kinds = schema.get("type") or []
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    return list(dict.fromkeys(kinds + ["null"] * bool(kinds and schema.get("nullable"))))


def alternatives(schema: Schema) -> list[Any]:
    only = schema.get("allOf", ())
    return schema.get("anyOf") or schema.get("oneOf") or (only if len(only) == 1 else [])


def resolve(reference: str, root: Schema) -> Any:
    start, *steps = unquote(reference).split("/")
    try:
        target: Any = {"#": root}[start]
        for step in steps:
            target = target[
                int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"the $ref {reference!r:.60} names nothing in its tool, and nothing is fetched"
        ) from None
    return target
