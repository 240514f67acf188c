"""Reading the values of a config.json."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from llmctl.recipes.errors import InputError

logger = logging.getLogger(__name__)

Config = Mapping[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


def size(config: Config, key: str, default: int | None = None) -> int:
    """A positive integer. With a `default`, the key may be missing or null."""
    value = config[key] if default is None or config.get(key) is not None else default
    if type(value) is not int or value < 1:
        raise InputError(f"{key} must be a positive integer, not {value!r}")
    return value


def positive(config: Config, key: str, default: float = 1.0) -> float:
    value = config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise InputError(f"{key} must be a positive number, not {value!r}")
    return float(value)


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
    kind = FULL if kinds[index] == "attention" else kinds[index]  # Its older name.
    if kind not in known:
        raise InputError(f"layer_types has {kind!r}, but this model runs only {' and '.join(known)}")
    return kind


def window(config: Config, index: int, slides: bool) -> int:
    """A layer's sliding window, or 0. `slides` is the family's rule for a config without `layer_types`."""
    kind = layer_type(config, index, SLIDING if slides else FULL)
    if kind == SLIDING and config.get("sliding_window") is None:
        raise InputError(f"layer_types has {SLIDING!r}, but there is no sliding_window")
    return size(config, "sliding_window") if kind == SLIDING else 0


def uniform_window(config: Config, index: int, slides: bool) -> int:
    """The same, for a family in which all layers slide or none does. `layer_types` must agree."""
    kind = SLIDING if slides else FULL
    layer_type(config, index, kind, known=[kind])
    return window(config, index, slides)


@cache
def warn_once(message: str) -> None:
    """One command reads a model's folder many times."""
    logger.warning("%s", message)
