"""The table of a recipe's keys, from the schema. As a script, it rewrites the table in a Markdown file."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import Section, alternatives, section_in

MARK = "<!-- `make docs` writes the rest of this page from the schema. -->"
_TYPES = {int: "integer", float: "number", str: "text", bool: "true or false", dict: "mapping"}


def with_reference(page: str) -> str:
    """The page up to its mark, then the tables."""
    return "\n".join([page[: page.index(MARK)] + MARK, *_tables(Recipe, "")]) + "\n"


def _tables(section: type[Section], path: str) -> Iterator[str]:
    summary = (section.__doc__ or "").strip().splitlines()[0]
    yield f"\n### {f'`{path}`' if path else 'Top level'}\n\n{summary}\n"
    yield "| key | values | default | meaning |\n| --- | --- | --- | --- |"
    inner = {}
    for name, field in section.model_fields.items():
        default = (
            "required"
            if field.is_required()
            else _written(field.default)
            if not field.default_factory
            else ""
        )
        if nested := section_in(field.annotation):
            inner[f"{path}.{name}".lstrip(".")] = nested
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        yield f"| `{name}` | {_values(field.annotation)} | {default} | {meaning} |"
    for inner_path, nested in inner.items():
        yield from _tables(nested, inner_path)


def _values(annotation: Any) -> str:
    names = []
    for kind in alternatives(annotation):
        if get_origin(kind) is list:
            names.append(f"list of {_values(get_args(kind)[0])}")
        elif isinstance(kind, str | int):
            names.append(_written(kind))
        elif section_in(kind):
            names.append("section")
        elif kind is not NoneType:
            names.append(_TYPES.get(get_origin(kind) or kind, "any"))
    return ", ".join(names)


def _written(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(value, default=str).strip(chr(34))}`"


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_reference(file.read_text(encoding="utf-8")), encoding="utf-8")
