"""Mistral and Ministral: Llama's layers, with a sliding window in all of them or in some."""

from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.wrapped import PREFIXES
from llmctl.runtime.checkpoint.keys import Config, window
from llmctl.runtime.checkpoint.rope import ORIGINAL, context_length, parameters

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "eos_token_id": 2,
}


def _layer(config: Config, index: int) -> LayerSpec:
    slides = config["sliding_window"] is not None
    return LayerSpec(
        AttentionSpec.from_config(config, window=window(config, index, slides)), MlpSpec.from_config(config)
    )


MISTRAL = Family("MistralForCausalLM", _layer, DEFAULTS, prefixes=PREFIXES, aliases=("MinistralForCausalLM",))
MINISTRAL = Family(
    "MinistralForCausalLM", _layer, DEFAULTS, prefixes=PREFIXES, aliases=("MistralForCausalLM",)
)
"""`transformers` takes a Mistral with `layer_types` for this, and saves it so."""


def _unscaled_positions(config: Config) -> dict[str, Any]:
    """Beyond its original length, Ministral 3 scales each query by its position. Sequences end there."""
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        raise InputError("rope_parameters is missing, which Ministral 3 needs")
    if config.get("layer_types"):
        raise InputError("layer_types is set, which transformers ignores for Ministral 3; remove it")
    rope, length = parameters(config), context_length(config)
    return {"max_positions": min(length, rope[ORIGINAL]) if rope.get("llama_4_scaling_beta") else length}


_THIRD = {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
MINISTRAL3 = Family(
    "Ministral3ForCausalLM", _layer, {**DEFAULTS, **_THIRD}, _unscaled_positions, prefixes=PREFIXES
)
