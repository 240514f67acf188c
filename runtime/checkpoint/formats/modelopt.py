"""What the config of a ModelOpt export declares. `quantize` writes this format."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

SCHEMES = {
    "FP8": ("fp8", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "channel"),
    "FP8_PB_WO": ("fp8", "block"),
    "W4A16_AWQ": ("int4_awq", None),
    "W4A16_NVFP4": ("nvfp4", None),
    "NVFP4": ("nvfp4", None),
}
"""The algo and the granularity of each `quant_algo`. NVFP4's four-bit inputs are left in 16 bits."""
MIXED = "MIXED_PRECISION"
KEYS = {"quant_algo", "kv_cache_quant_algo", "kv_cache_scheme"}
"""Those by which its config is known, since older releases write no `quant_method`."""


@dataclass(frozen=True, kw_only=True)
class ModelOptStorage(Storage):
    @property
    def not_for_experts(self) -> str | None:
        return "ModelOpt's W4A16_AWQ" if self.algo == "int4_awq" else None


@dataclass(frozen=True, kw_only=True)
class MixedStorage(Storage):
    """Each module has its own scheme. Those that are not listed are not quantized."""

    modules: Mapping[str, Storage] = field(repr=False, hash=False)

    def of(self, module: str) -> Storage | None:
        return self.modules.get(_key(module))

    def renamed(self, own_name: Callable[[str], str | None]) -> Self:
        """It forgets the modules of a vision tower."""
        modules = {own: scheme for name, scheme in self.modules.items() if (own := own_name(name))}
        return replace(self, algo=_joined(modules) or self.algo, modules=modules)


def _key(module: str) -> str:
    """A layer's experts are listed one by one or together, and under whichever name their parent had."""
    return re.sub(r"(\.layers\.\d+)\.(\w+\.)?experts(\..*)?$", r"\1.experts", module)


def _joined(modules: Mapping[str, Storage]) -> str:
    return "+".join(sorted({scheme.algo for scheme in modules.values()}))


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
    return _declare_mixed(config.get("quantized_layers")) if name == MIXED else _declare_one(name, config)


def _declare_mixed(layers: dict[str, Any] | None) -> Storage:
    if not layers:
        raise InputError(f"ModelOpt's {MIXED} needs quantized_layers, which says how each module is stored")
    modules: dict[str, Storage] = {}
    for module, config in layers.items():
        try:
            scheme = _declare_one(str(config.get("quant_algo")).upper(), config)
        except InputError as error:
            raise InputError(f"{module}: {error}") from None
        if "embed_tokens" in module:
            raise InputError(f"ModelOpt's {MIXED} with a quantized embedding is not supported")
        if modules.setdefault(_key(module), scheme) != scheme:
            raise InputError(
                f"{module} is not quantized like the other experts of its layer, which is not supported"
            )
    return MixedStorage("modelopt", _joined(modules), modules=modules)


def _declare_one(name: str, config: dict[str, Any]) -> Storage:
    if name not in SCHEMES:
        raise InputError(
            f"the weights format {name} is not supported, only ModelOpt's {', '.join(SCHEMES)}, "
            f"and {MIXED} of these"
        )
    (algo, granularity), size = SCHEMES[name], _group_size(config)
    if config.get("has_zero_point"):
        raise InputError(f"ModelOpt's {name} with zero points is not supported, only without")
    usual = 16 if algo == "nvfp4" else 128
    if (granularity == "block" or algo == "nvfp4") and size not in (None, usual):
        raise InputError(f"ModelOpt's {name} in blocks of {size} is not supported, only of {usual}")
    size = None if algo == "fp8" else declared_group_size(usual if size is None else size)
    return ModelOptStorage("modelopt", algo, size, granularity=granularity)


def _group_size(config: dict[str, Any]) -> Any:
    try:  # config.json says it in another way than hf_quant_config.json.
        return config["config_groups"]["group_0"]["weights"]["group_size"]
    except (KeyError, TypeError):
        return config.get("group_size")
