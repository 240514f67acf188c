"""Walking a set of options through the tables, into a recipe's keys, notes and problems."""

import difflib
from collections.abc import Mapping
from types import NoneType
from typing import Any, NamedTuple

from llmctl.api.compat.keys import KEYWORDS
from llmctl.api.compat.quantization import QUANTIZATION, STORED
from llmctl.api.compat.rules import SAME, LackingError, Rule, Table, Values
from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.document import Key
from llmctl.recipes.loader import plain
from llmctl.recipes.problems import dotted, keys_of, known_part
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import alternatives

LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len")
"""The keys that are in both `build` and `runtime`."""


class Setting(NamedTuple):
    value: Any
    origin: Key
    """The option that it came from."""
    respelled: bool = False


class Translation:
    def __init__(self, options: Values, table: Table = KEYWORDS, limits_in: str = "build") -> None:
        """`limits_in` is the section that takes the `LIMITS`."""
        self.options, self._limits_in = options, limits_in
        self.settings: dict[str, Setting] = {}
        """By dotted key of the recipe."""
        self.notes: dict[Key, str] = {}
        self.problems: dict[Key, str] = {}
        self._implied: dict[str, Setting] = {}
        # A key without a section wins over the same key in one.
        first = {name: options[name] for name in ("build", "build_config", "runtime") if name in options}
        self._walk({**first, **options}, table, ())
        self.settings |= self._implied

    def take(self, section: str, *, origin: str) -> dict[str, Setting]:
        """Remove the settings in this section of the recipe that came from one option."""
        keys = [
            key for key, own in self.settings.items() if key.startswith(section) and own.origin[0] == origin
        ]
        return {key: self.settings.pop(key) for key in keys}

    def _walk(self, options: Values, table: Table, at: Key) -> None:
        before, num_problems = dict(self.settings), len(self.problems)
        for name, value in options.items():
            path, rule = (*at, str(name)), table.rule_for(name)
            ours = f"{table.home or ''}.{name}".lstrip(".")
            if isinstance(rule, Table):
                self._section(value, rule, path)
            elif rule is SAME or (rule is QUANTIZATION and value is None):
                if value is not None or _takes_none(self._place(ours)):
                    self._set(ours, Setting(value, path))
            elif rule:
                self._apply(rule, value, options, ours, path)
            elif table.home or (table.home == "" and _is_ours(ours)):
                self._set(ours, Setting(value, path))
            else:
                self.problems[path] = _unknown(path, table)
            if at and len(self.problems) > num_problems:  # The section's other keys would only add noise.
                self.settings = before
                return

    def _section(self, value: Any, table: Table, path: Key) -> None:
        value = plain(value)
        if isinstance(value, Mapping):
            self._implied |= {self._place(key): Setting(own, path) for key, own in table.implies.items()}
            if table.home and not value:
                self._set(table.home, Setting({}, path))
            self._walk(value, table, path)
        elif value is None and (table.home in (None, "build")):
            for key, own in table.if_none.items():
                self._set(key, Setting(own, path, respelled=True))
        elif table.home:
            self._set(table.home, Setting(value, path))
        else:
            self.problems[path] = f"{dotted(path)} is a section, not {value!r:.60}; put its keys under it"

    def _apply(self, rule: Rule, value: Any, beside: Values, ours: str, path: Key) -> None:
        try:
            meaning = {} if value is None else rule.apply(value, beside)
        except LackingError as lacking:
            self.problems[path] = f"{dotted(path)} can't be {plain(value)!s:.60}: {lacking}"
            return
        if isinstance(meaning, str):
            self.notes[path] = meaning
        else:
            for key, own in meaning.items():
                self._set(key, Setting(own, path, respelled=key != ours))

    def _set(self, key: str, setting: Setting) -> None:
        key, setting = self._place(key), setting._replace(value=plain(setting.value))
        other = self.settings.get(key, setting)
        if other.value != setting.value and (other.respelled or setting.respelled):
            if setting.value is None or other.value is None:  # That one is only left unset.
                self.settings[key] = other if setting.value is None else setting
                return
            names = dotted(other.origin), dotted(setting.origin)
            self.problems[setting.origin] = f"{names[0]} and {names[1]} disagree; give only one"
        self.settings[key] = setting

    def _place(self, key: str) -> str:
        name = key.partition(".")[0]
        if name in LIMITS:
            return f"{self._limits_in}.{key}"
        if name in Recipe.model_fields or key == STORED:
            return key
        if name in BuildConfig.model_fields:
            return f"build.{key}"
        return f"runtime.{key}"


OUR_KEYWORDS = [*Recipe.model_fields, *BuildConfig.model_fields, *RuntimeConfig.model_fields]


def _is_ours(key: str) -> bool:
    """Also if it belongs in another section, which the recipe's own check then names."""
    return key.partition(".")[0] in {known[-1] for known in keys_of(Recipe)}


def _takes_none(key: str) -> bool:
    return NoneType in alternatives(known_part(tuple(key.split(".")))[1])


def _unknown(path: Key, table: Table) -> str:
    name, is_top = str(path[-1]), len(path) == 1
    known = [*table.rules, *(OUR_KEYWORDS if is_top else ())]
    if close := difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1, cutoff=0.85):
        remedy = f"did you mean {close[0]!r}?"
    elif is_top:
        remedy = "llmctl has nothing of that name, so leave it out. `llmctl recipes show fp8` lists its keys"
    else:
        remedy = f"the keys here are {', '.join(known)}"
    return f"unknown key {dotted(path)!r}; {remedy}"
