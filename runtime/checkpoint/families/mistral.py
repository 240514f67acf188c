"""Mistral and Ministral: Llama's layers, with a sliding window in all of them or in some."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config, window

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


MISTRAL = Family("MistralForCausalLM", _layer, DEFAULTS, aliases=("MinistralForCausalLM",))
MINISTRAL = Family("MinistralForCausalLM", _layer, DEFAULTS, aliases=("MistralForCausalLM",))
"""`transformers` takes a Mistral with `layer_types` for this, and saves it so."""
