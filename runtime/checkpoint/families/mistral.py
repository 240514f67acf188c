"""Mistral: Llama's layers, with a sliding window."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config, window

DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}


def _layer(config: Config, index: int) -> LayerSpec:
    slides = config["sliding_window"] is not None
    return LayerSpec(
        AttentionSpec.from_config(config, window=window(config, index, slides)), MlpSpec.from_config(config)
    )


MISTRAL = Family("MistralForCausalLM", _layer, DEFAULTS)
