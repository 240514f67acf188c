"""From a recipe file, the flags over it and Python's keywords to one checked `Recipe`."""

import copy
import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from llmctl.recipes.document import Document, Key, Place, parse_value, read_document
from llmctl.recipes.errors import InputError
from llmctl.recipes.problems import dotted, explain
from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import Section

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).parent / "shipped"
PATH_KEYS: tuple[Key, ...] = (
    ("model",),
    ("quantization", "calibration", "dataset"),
    ("bench", "dataset"),
    ("bench", "lora"),
    ("runtime", "peft_cache_config", "lora_prefetch_dir"),
    ("runtime", "speculative_config", "speculative_model_dir"),
    ("runtime", "speculative_config", "speculative_model"),
)
"""The keys that hold either a name or a path."""
DATASET_WORDS = ("self", "cnn_dailymail")


def shipped_recipes() -> list[Path]:
    return sorted(SHIPPED.glob("*.yaml"))


def find_recipe(name: str | Path) -> Path:
    """The file at this path, else the shipped recipe of this name."""
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path) and not os.path.isdir(path):  # A dangling link must not mean a shipped recipe.
        return path
    shipped = {file.name: file for file in shipped_recipes()}
    wanted = str(name).lower().removesuffix(".yaml") + ".yaml"
    if wanted in shipped:
        if os.path.isfile(wanted):
            logger.warning("%s means the shipped recipe; the file in this folder is ./%s", name, wanted)
        return shipped[wanted]
    if os.path.isdir(path):
        raise InputError(f"{name} is a folder, not a recipe; give it as --model or --engine")
    close = difflib.get_close_matches(wanted, shipped, n=1, cutoff=0.8)
    remedy = f"did you mean {close[0]!r}?" if close else f"the shipped ones are {', '.join(shipped)}"
    raise InputError(f"{name}: no such file or shipped recipe; {remedy}")


def load_recipe(
    source: str | Path | Recipe | None = None,
    *,
    extra_options: str | Path | None = None,
    values: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> Recipe:
    """Each argument is laid over those before it. One InputError reports all that is wrong.

    `source` is a path, a shipped name or a recipe. `extra_options` is a YAML file of `runtime` keys.
    `values` maps keys, which may be dotted, to values. `overrides` are `dotted.key=value` strings.
    """
    layers = Layers(source)
    if extra_options is not None:
        layers.add_file(("runtime",), Path(os.path.expanduser(extra_options)))
    for name, value in (values or {}).items():
        layers.add(tuple(name.split(".")), Document("", plain(value)))
    layers.add_overrides(overrides)
    return layers.recipe()


def read_keys(path: Path) -> Document:
    """A file of `key: value` lines."""
    document = read_document(path)
    if document.readable and not isinstance(document.value, dict | None):
        document.complain(1, "expected lines of `key: value`")
        document.readable = False
    document.value = document.value or {}
    return document


def plain(value: Any) -> Any:
    """A Python argument as YAML would give it. A typed section counts for the keys that were set in it."""
    if isinstance(value, Section):
        return plain(value.given())
    if isinstance(value, SimpleNamespace):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


class Layers:
    """Merged values, with the place that each came from."""

    def __init__(self, source: str | Path | Recipe | None) -> None:
        self.tree: dict[str, Any] = {}
        self.problems: list[tuple[Place, str]] = []
        self._places: dict[Key, Place] = {}
        self._folders: dict[Key, Path] = {}
        self._readable = True
        if isinstance(source, Recipe):
            # Without its defaults, which would clash with another spelling of the same key.
            self.tree = source.model_dump(mode="json", exclude_defaults=True)
        elif source is not None:
            self.add_file((), find_recipe(source))

    def add_overrides(self, overrides: Sequence[str]) -> None:
        for override in overrides:
            name, equals, text = override.partition("=")
            if equals and all(name.strip().split(".")):
                self.add(tuple(name.strip().split(".")), parse_value(f"--set {name}", text))
            else:
                self.problems.append((Place(f"--set {override}"), "expected dotted.key=value"))

    def add_file(self, key: Key, path: Path) -> None:
        document = read_keys(path)
        self._places.setdefault(key, Place(document.source))
        self.add(key, document)

    def add(self, key: Key, document: Document) -> None:
        self.problems += document.problems
        self._readable &= document.readable
        if not document.readable:
            return
        value = document.value
        for name in reversed(key):
            value = {name: value}

        def merge(into: dict[str, Any], new: dict[str, Any], at: Key) -> None:
            for name, item in new.items():
                here = (*at, name)
                place = Place(document.source, document.lines.get(here[len(key) :], 0))
                if isinstance(item, dict):
                    if not isinstance(into.get(name), dict):
                        into[name], self._places[here] = {}, place
                    self._places.setdefault(here, place)
                    merge(into[name], item, here)
                else:
                    into[name], self._folders[here] = item, document.folder
                    if isinstance(item, list):
                        self._places = {k: p for k, p in self._places.items() if k[: len(here)] != here}
                    self._places[here] = place

        merge(self.tree, value, ())
        for inner, line in document.lines.items():  # Adds the keys inside lists.
            self._places.setdefault((*key, *inner), Place(document.source, line))

    def recipe(self, *, check_paths: bool = True) -> Recipe:
        if self._readable:
            for key in PATH_KEYS if check_paths else ():
                self._resolve_path(key)
            try:
                recipe = Recipe.model_validate(self.tree)
            except ValidationError as failure:
                self.problems += [(self._place(key), message) for key, message in explain(failure)]
        if self.problems:
            lines = (
                f"{place}: {text}" if place.source else text for place, text in sorted(set(self.problems))
            )
            raise InputError("\n".join(lines))
        return recipe

    def _place(self, key: Key) -> Place:
        known = (self._places[key[:size]] for size in range(len(key), -1, -1) if key[:size] in self._places)
        return next(known, Place(""))

    def _resolve_path(self, key: Key) -> None:
        section: Any = self.tree
        for name in key[:-1]:
            section = section.get(name) if isinstance(section, dict) else None
        value = section.get(key[-1]) if isinstance(section, dict) else None
        if (
            key not in self._folders
            or isinstance(value, bool)
            or not isinstance(value, str | int)
            or value == ""
        ):
            return
        value = section[key[-1]] = str(value)
        path = self._folders[key] / os.path.expanduser(value)
        if key[-1] == "dataset" and value.lower() in DATASET_WORDS:
            section[key[-1]] = value.lower()
        elif os.path.exists(path):
            section[key[-1]] = os.path.abspath(path)
        elif (
            key[-1] == "lora_prefetch_dir"
            or value.startswith((".", "/", "~"))
            or value.lower().endswith((".txt", ".json", ".jsonl", ".csv", ".parquet", "/"))
        ):
            message = f"{dotted(key)}: {os.path.abspath(path)} does not exist"
            remedy = "; a path in a file is relative to that file" if self._place(key).line else ""
            self.problems.append((self._place(key), message + remedy))
