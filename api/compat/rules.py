"""What the tables are made of. Each key of another tool takes effect, gets a note, or is refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmctl.recipes.document import scalar

Values = Mapping[str, Any]


class LackingError(Exception):
    """The key asks for something that llmctl does not have. The message is the reason."""


@dataclass(frozen=True)
class Rule:
    apply: Callable[[Any, Values], Values | str]
    """From a value, and the options beside it, to our keys with their values; or to a note. It is not
    asked about None, which in both tools leaves a key unset."""
    default: Any = None
    """What an option class reports for the key until it is set."""


@dataclass(frozen=True)
class Table:
    """A section's keys."""

    rules: Mapping[str, "Rule | Table"]
    home: str | None = None
    """Our section that takes the keys without a rule."""
    implies: Values = field(default_factory=dict)
    """What giving the section at all sets."""
    if_none: Values = field(default_factory=dict)

    def rule_for(self, name: str) -> "Rule | Table | None":
        return self.rules.get(name)


ANYWAY = "that is what llmctl does anyway"

SAME = Rule(lambda value, beside: {})
"""For a key of ours that the other tools also let be None."""


def to(key: str, convert: Callable[[Any], Any] = lambda value: value, default: Any = None) -> Rule:
    return Rule(lambda value, beside: {key: convert(value)}, default)


def note(why: str, default: Any = None) -> Rule:
    return Rule(lambda value, beside: why, default)


def only(*allowed: Any, lacking: str) -> Rule:
    """For a feature that llmctl lacks. The values that leave it off get a note."""
    return choice({}, anyway=allowed, lacking=lacking)


def choice(meanings: Mapping[Any, Values], *, anyway: tuple[Any, ...] = (), lacking: str) -> Rule:
    """By value, which is a lower-case word, a number or a switch."""

    def apply(value: Any, beside: Values) -> Values | str:
        if (key := word(value)) in list(meanings):
            return meanings[key]
        if key in anyway:
            return ANYWAY
        raise LackingError(lacking)

    return Rule(apply, next(iter(anyway), None))


def renamed(key: str, words: Mapping[str, str], lacking: Mapping[str, str] | None = None) -> Rule:
    """For a choice of ours, some of whose words the other tools spell otherwise, or have besides."""

    def apply(value: Any, beside: Values) -> Values:
        name = str(word(value)).removeprefix("torch.")
        if lacking and name in lacking:
            raise LackingError(lacking[name])
        return {key: words.get(name, value if isinstance(value, str | int) else name)}

    return Rule(apply)


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def word(value: Any) -> Any:
    """Text in lower case, unless it is a number or a switch that was put in quotes."""
    return scalar(value.strip().lower()) if isinstance(value, str) and value.strip() else value


def switch(value: Any) -> bool:
    if word(value) not in (True, False):
        raise LackingError("it takes true or false")
    return bool(word(value))


def summary(notes: Mapping[str, str]) -> str:
    """One line for all notes, which are reasons by key."""
    by_reason: dict[str, list[str]] = {}
    for key, why in notes.items():
        by_reason.setdefault(why, []).append(key)
    return "; ".join(f"{', '.join(keys)} ({why})" for why, keys in by_reason.items())
