"""What the config of a ModelOpt export declares. `quantize` writes this format."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size
from llmctl.runtime.checkpoint.module_patterns import matcher

SCHEMES = {
    "FP8": ("fp8", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "channel"),
    "FP8_PB_WO": ("fp8", "block"),
    "W4A16_AWQ": ("int4_awq", None),
}
"""The algo and the granularity of each `quant_algo`."""
KEYS = {"quant_algo", "kv_cache_quant_algo", "kv_cache_scheme"}
"""Those by which its config is known, since older releases write no `quant_method`."""


@dataclass(frozen=True, kw_only=True)
class ModelOptStorage(Storage):
    excluded: tuple[str, ...] = field(default=(), repr=False)
    """Patterns of the modules that are not quantized."""

    def of(self, module: str) -> Storage | None:
        return None if matcher(self.excluded)(module) else self

    def renamed(self, own_name: Callable[[str], str | None]) -> Self:
        return replace(self, excluded=tuple(filter(None, map(own_name, self.excluded))))


def quant_algo(algo: str, granularity: str | None) -> str | None:
    """ModelOpt's name. Only FP8 has a choice of granularity."""
    scheme = algo, granularity if algo == "fp8" else None
    return next((name for name in SCHEMES if SCHEMES[name] == scheme), None)


def declare(config: dict[str, Any]) -> Storage | None:
    name = str(config.get("quant_algo") or "none").upper()
    if name == "NONE":
        if groups := [key for key in ("config_groups", "quantized_layers") if config.get(key)]:
            raise InputError(f"ModelOpt's {groups[0]} without a quant_algo is not supported")
        return None
    if name not in SCHEMES:
        raise InputError(f"the weights format {name} is not supported, only ModelOpt's {', '.join(SCHEMES)}")
    (algo, granularity), size = SCHEMES[name], _group_size(config)
    if config.get("has_zero_point"):
        raise InputError(f"ModelOpt's {name} with zero points is not supported, only without")
    if granularity == "block" and size not in (None, 128):
        raise InputError(f"ModelOpt's {name} in blocks of {size} is not supported, only of 128")
    size = None if algo == "fp8" else declared_group_size(128 if size is None else size)
    excluded = tuple(map(str, config.get("exclude_modules") or config.get("ignore") or ()))
    return ModelOptStorage("modelopt", algo, size, granularity=granularity, excluded=excluded)


def _group_size(config: dict[str, Any]) -> Any:
    try:  # config.json says it in another way than hf_quant_config.json.
        return config["config_groups"]["group_0"]["weights"]["group_size"]
    except (KeyError, TypeError):
        return config.get("group_size")
