"""What the config of a ModelOpt export declares. `quantize` writes this format."""

from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

ALGO_NAMES = {"fp8": "FP8", "int4_awq": "W4A16_AWQ"}
KEYS = {"quant_algo", "kv_cache_quant_algo", "kv_cache_scheme"}
"""Those by which its config is known, since older releases write no `quant_method`."""


def declare(config: dict[str, Any]) -> Storage | None:
    name = str(config.get("quant_algo") or "none").upper()
    if name == "NONE":
        if groups := [key for key in ("config_groups", "quantized_layers") if config.get(key)]:
            raise InputError(f"ModelOpt's {groups[0]} without a quant_algo is not supported")
        return None
    if name == "FP8":
        return Storage("modelopt", "fp8")
    if name != "W4A16_AWQ":
        raise InputError(f"the weights format {name} is not supported, only ModelOpt's FP8 and W4A16_AWQ")
    if config.get("has_zero_point"):
        raise InputError("ModelOpt's W4A16_AWQ with zero points is not supported, only without")
    try:  # config.json says it in another way than hf_quant_config.json.
        size = config["config_groups"]["group_0"]["weights"]["group_size"]
    except (KeyError, TypeError):
        size = config.get("group_size", 128)
    return Storage("modelopt", "int4_awq", declared_group_size(size))
