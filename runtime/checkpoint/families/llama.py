"""Llama 2 and 3, and the many models that are saved as one, such as SmolLM2."""

from typing import Any

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import FULL, Config, layer_type, warn_once

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}


def _layer(config: Config, index: int) -> LayerSpec:
    layer_type(config, index, FULL, known=[FULL])
    bias = bool(config.get("attention_bias"))
    return LayerSpec(
        AttentionSpec.from_config(config, qkv_bias=bias, out_bias=bias),
        MlpSpec.from_config(config, bias=bool(config.get("mlp_bias"))),
    )


def _extras(config: Config) -> dict[str, Any]:
    if 0 < (config.get("sliding_window") or 0) < config["max_position_embeddings"]:
        warn_once("config.json sets sliding_window, which Llama's attention does not have; it is not applied")
    return {}


LLAMA = Family("LlamaForCausalLM", _layer, DEFAULTS, _extras, aliases=("LLaMAForCausalLM",))
