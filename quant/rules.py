"""A recipe's quantization settings as ModelOpt's rules, of which the last that matches a quantizer holds."""

import copy
from typing import Any

from llmctl.quant.exclusions import excluded_modules
from llmctl.quant.settings import group_size
from llmctl.recipes.schema import QuantizationConfig
from llmctl.runtime.checkpoint.config import ModelConfig


def modelopt_config(wanted: QuantizationConfig, model: ModelConfig) -> dict[str, Any]:
    import modelopt.torch.quantization as mtq

    fp8 = {
        "tensor": mtq.FP8_DEFAULT_CFG,
        "channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    }
    preset = mtq.INT4_AWQ_CFG if wanted.algo == "int4_awq" else fp8[wanted.granularity]
    rules = copy.deepcopy(preset["quant_cfg"])
    for rule in rules:
        if wanted.algo == "int4_awq" and "block_sizes" in rule.get("cfg", {}):
            rule["cfg"]["block_sizes"][-1] = group_size(wanted, model)
    for module in excluded_modules(wanted.exclude_modules, model):
        rules.append({"quantizer_name": _quantizers(module), "enable": False})
    if wanted.algo == "none":  # ModelOpt refuses rules for weights that end up enabling none.
        rules = [{"quantizer_name": "*", "enable": False}]
    if wanted.kv_cache == "fp8":
        rules += mtq.FP8_KV_CFG["quant_cfg"]
    return {"quant_cfg": rules, "algorithm": preset["algorithm"]}


def _quantizers(module: str) -> str:
    """In memory, the module that holds a layer's experts may have another name than on disk."""
    return ".".join([*module.split(".")[:3], "*experts.*"]) if module.endswith(".experts") else f"{module}.*"
