"""A recipe, with options in any tool's spelling laid over it."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.api.compat.keys import KEYWORDS
from llmctl.api.compat.options import Options
from llmctl.api.compat.quantization import STORED
from llmctl.api.compat.rules import Table, summary, word
from llmctl.api.compat.translation import LIMITS, Setting, Translation
from llmctl.recipes.document import Document, Key, Place
from llmctl.recipes.loader import Layers, read_keys
from llmctl.recipes.problems import dotted
from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import Section

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    recipe: Recipe
    notes: dict[str, str]
    """Why each of these options has no effect."""
    stored: dict[str, str]
    """What options say that the checkpoint's format is."""

    @property
    def all_notes(self) -> dict[str, str]:
        """Formats that are still in `stored` have not been checked."""
        return self.notes | dict.fromkeys(self.stored, "the checkpoint says what its format is")

    def log_notes(self) -> None:
        if notes := self.all_notes:
            logger.warning("These options have no effect: %s", summary(notes))


def load_recipe(
    source: str | Path | Recipe | None = None,
    *,
    extra_options: str | Path | None = None,
    values: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> Recipe:
    """Each argument is laid over those before it. One InputError reports all that is wrong.

    `source` is a path, a shipped name or a recipe. `extra_options` is a YAML file of `runtime` keys, or of
    TensorRT-LLM's options. `values` maps keys, which may be dotted, to values. `overrides` are
    `dotted.key=value` strings.
    """
    values = dict(values or {})
    if word(values.get("quantization")) == "none":  # As in a file, it removes the section.
        values["quantization"] = None
    loaded = load(source, extra_options, values, overrides)
    loaded.log_notes()
    return loaded.recipe


def load(
    source: str | Path | Recipe | None,
    file: str | Path | None,
    options: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    built: bool = False,
) -> Loaded:
    """`built` says that the source is an engine's recipe, whose limits and checkpoint are fixed."""
    stack = Stack(source, built=built)
    if file is not None:
        stack.add(read_keys(Path(os.path.expanduser(file))), "runtime")
    stack.add_keywords(options)
    return stack.load(overrides)


def _other_keys_in(section: Section) -> dict[str, Any]:
    """What the option classes in a recipe hold beyond its own keys."""
    inner = {name: _other_keys_in(own) for name, own in vars(section).items() if isinstance(own, Section)}
    own_keys = section.other_keys if isinstance(section, Options) else {}
    return {name: keys for name, keys in inner.items() if keys} | own_keys


class Stack:
    """A recipe, and sets of options that are laid over it in turn."""

    def __init__(self, source: str | Path | Recipe | None, *, built: bool = False) -> None:
        self.layers, self._built = Layers(source), built
        self._settings: dict[str, Setting] = {}
        self._notes: dict[str, str] = {}
        self._stored: dict[str, str] = {}
        self._calibration: list[tuple[Document, dict[str, Setting]]] = []
        if isinstance(source, Recipe):
            self.add(Document("", _other_keys_in(source)), "runtime")

    def add_keywords(self, options: Mapping[str, Any]) -> None:
        """A limit shapes the build, unless that is given or done already."""
        has_build = any(options.get(name) is not None for name in ("build", "build_config"))
        self.add(Document("", options), "runtime" if self._built or has_build else "build")

    def add(self, document: Document, limits_in: str, table: Table = KEYWORDS, prefix: str = "") -> None:
        """`prefix` is what stands before a key where the user wrote it."""
        self.layers.add((), Document("", {}, problems=document.problems, readable=document.readable))
        if not document.readable:
            return
        found = Translation(document.value, table, limits_in)
        self._calibration.append((document, found.take("quantization", origin="calib_config")))
        if found.options.get("quant_config") is not None:
            self._settle_quant_config(found)
        if stored := found.settings.pop(STORED, None):
            self._stored[prefix + dotted(stored.origin)] = stored.value
            if not self._built:
                found.settings["quantization"] = stored._replace(value=None)
        self._notes |= {prefix + dotted(key): why for key, why in found.notes.items()}
        self.layers.problems += [
            (Place(document.source, document.lines.get(key, 0)), prefix + text)
            for key, text in found.problems.items()
        ]
        self._lay(document, found.settings)

    def load(self, overrides: Sequence[str] = (), *, check_paths: bool = True) -> Loaded:
        self._add_calibration()
        self.layers.add_overrides(overrides)
        recipe = self.layers.recipe(check_paths=check_paths)
        fixed = {*self._settings, *(override.partition("=")[0].strip() for override in overrides)}
        for key in () if self._built else LIMITS:
            # A limit that was given without a section is met, if need be by building for it.
            given = self._settings.get(f"runtime.{key}")
            if given and not dotted(given.origin).startswith("runtime") and f"build.{key}" not in fixed:
                asked, most = getattr(recipe.runtime, key), getattr(recipe.build, key)
                if asked and most and asked > most:
                    recipe.build = recipe.build.model_copy(update={key: asked})
        return Loaded(recipe, self._notes, self._stored)

    def _add_calibration(self) -> None:
        """Last, since by itself it would turn quantization on."""
        for document, settings in self._calibration:
            if self.layers.tree.get("quantization") and not self._built:
                self._lay(document, settings)
            elif settings:
                self._notes["calib_config"] = "nothing is being quantized"
        made = self._settings.get("quantization.algo")
        if made and made.origin[0] == "quant_config" and isinstance(self.layers.tree["quantization"], dict):
            calibration = self.layers.tree["quantization"].setdefault("calibration", {})
            if calibration.get("dataset", "cnn_dailymail") == "cnn_dailymail":
                calibration.setdefault("fallback", "self")  # As in the shipped recipes.

    def _settle_quant_config(self, found: Translation) -> None:
        """Unlike our section, it quantizes only what it names."""
        settings, origin = found.take("quantization", origin="quant_config"), ("quant_config",)
        algo, kv_cache = settings.get("quantization.algo"), settings.get("quantization.kv_cache")
        if kv_cache:  # Also on a checkpoint that is quantized already, without scales for it.
            found.settings["runtime.kv_cache_config.dtype"] = kv_cache
        if not self._built and STORED not in found.settings and (algo or kv_cache):
            found.settings |= dict.fromkeys(
                ("quantization.algo", "quantization.kv_cache"), Setting("none", origin)
            )
            found.settings |= settings
            return
        idle = [setting.origin for setting in settings.values() if setting not in (algo, kv_cache)]
        found.notes |= {key: "nothing is being quantized" for key in idle if key[-1] != "quant_algo"}
        if algo:
            found.settings[STORED] = algo
        elif not self._built:
            found.settings.setdefault("quantization", Setting(None, origin))

    def _lay(self, document: Document, settings: dict[str, Setting]) -> None:
        self._settings |= settings
        for key, (value, origin, _) in sorted(settings.items(), key=lambda item: item[0].count(".")):
            lines: dict[Key, int] = {
                inner[len(origin) :]: line
                for inner, line in document.lines.items()
                if inner[: len(origin)] == origin
            }
            self.layers.add(tuple(key.split(".")), Document(document.source, value, document.folder, lines))
