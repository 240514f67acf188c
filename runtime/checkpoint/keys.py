"""Reading the values of a config.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from llmctl.recipes.errors import InputError

Config = Mapping[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


def size(config: Config, key: str, default: int | None = None) -> int:
    """A positive integer. With a `default`, the key may be missing or null."""
    value = config[key] if default is None else config.get(key) or default
    if type(value) is not int or value < 1:
        raise InputError(f"{key} must be a positive integer, not {value!r}")
    return value


def refuse(config: Config, *keys: str) -> None:
    """For keys that would change the output if they were set, and that llmctl does not apply."""
    for key in keys:
        if config.get(key):
            raise InputError(f"{key} is set to {config[key]!r}, which llmctl can't apply to this model")


def layer_type(config: Config, index: int, default: str, known: Sequence[str] = (FULL, SLIDING)) -> str:
    """A layer's entry in `layer_types`, or `default` if the config has no such list."""
    kinds, count = config.get("layer_types"), config["num_hidden_layers"]
    if kinds is None:
        return default
    if not isinstance(kinds, list) or len(kinds) != count:
        raise InputError(f"layer_types must be a list with one entry for each of the {count} layers")
    if kinds[index] not in known:
        raise InputError(f"layer_types has {kinds[index]!r}, but this model runs only {' and '.join(known)}")
    return kinds[index]


def window(config: Config, index: int, slides: bool) -> int:
    """A layer's sliding window, or 0. `slides` is the family's rule for a config without `layer_types`."""
    kind = layer_type(config, index, SLIDING if slides else FULL)
    return size(config, "sliding_window") if kind == SLIDING else 0
