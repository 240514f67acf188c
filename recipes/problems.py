"""The schema's complaints, in words that name the key, the cause and the remedy."""

import difflib
import reprlib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from llmctl.recipes.document import Key
from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import Section, alternatives, section_in


def keys_of(section: type[Section], prefix: Key = ()) -> Iterator[Key]:
    """Every key of a section and of the sections inside it."""
    for name, field in section.model_fields.items():
        yield (*prefix, name)
        if inner := section_in(field.annotation):
            yield from keys_of(inner, (*prefix, name))


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def explain(failure: ValidationError) -> list[tuple[Key, str]]:
    """One message for each key that is wrong."""
    messages: dict[Key, str] = {}
    for error in failure.errors():
        key, annotation = known_part(error["loc"])
        found = "" if error["type"] == "value_error" else reprlib.repr(error["input"])
        if error["type"] == "extra_forbidden":
            key = error["loc"]
            message = _unknown_key(key)
        elif error["type"] == "missing":
            message = f"the key {dotted(key)!r} is required; add it"
        elif error["type"] == "value_error":
            message = f"{dotted(key)}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
        elif error["type"] == "list_type":
            message = f"{dotted(key)} is {found}, but should be a list; write it as [a, b]"
        elif error["type"] == "model_type":
            message = f"{dotted(key)} is a section, not {found}; put its keys under it, indented"
        else:
            expected = error["msg"].replace("Input should", "should").replace("a valid ", "a ")
            expected = expected.split(", unable to")[0].split(", got ")[0].replace("a integer", "an integer")
            if len(error["loc"]) > len(key) and isinstance(error["loc"][-1], str):  # One branch of a union.
                words = [repr(one) for one in alternatives(annotation) if isinstance(one, str)]
                expected = " or ".join([expected, *(word for word in words if word not in expected)])
            given = "empty" if error["input"] in (None, "") else found
            message = f"{dotted(key)} is {given}, but {expected[0].lower()}{expected[1:]}"
        messages.setdefault(key, message)
    return list(messages.items())


def known_part(location: Key) -> tuple[Key, Any]:
    """The start of an error's location that is keys of the schema, and the last key's type."""
    annotation: Any = Recipe
    for depth, name in enumerate(location):
        if isinstance(name, int):  # An item of a list.
            continue
        section = section_in(annotation)
        if not section or name not in section.model_fields:
            return location[:depth], annotation
        annotation = section.model_fields[str(name)].annotation
    return location, annotation


def _unknown_key(key: Key) -> str:
    key = tuple(part for part in key[:-1] if not isinstance(part, int)) + key[-1:]
    name, known = str(key[-1]), list(keys_of(Recipe))
    spelling = name.lower().replace("-", "_")
    siblings = [str(other[-1]) for other in known if other[:-1] == key[:-1]]
    elsewhere = [
        other for other in known if spelling in (other[-1], dotted(other)) and other[:-1] != key[:-1]
    ]
    if elsewhere and spelling not in siblings:
        places = " or ".join(repr(dotted(other[:-1])) if other[:-1] else "no section" for other in elsewhere)
        return f"unknown key {name!r} here; {elsewhere[0][-1]!r} belongs under {places}"
    if close := difflib.get_close_matches(spelling, siblings, n=1):
        return f"unknown key {name!r}; did you mean {close[0]!r}?"
    return f"unknown key {name!r}; the keys here are {', '.join(siblings)}"
