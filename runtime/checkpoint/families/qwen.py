"""Qwen2, which biases its queries, keys and values, and Qwen3, which norms its queries and keys."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config, window

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def _window(config: Config, index: int) -> int:
    if not config.get("use_sliding_window"):
        return 0
    return window(
        config, index, config["sliding_window"] is not None and index >= config["max_window_layers"]
    )


def _qwen2_layer(config: Config, index: int) -> LayerSpec:
    attention = AttentionSpec.from_config(config, window=_window(config, index), qkv_bias=True)
    return LayerSpec(attention, MlpSpec.from_config(config))


def _qwen3_layer(config: Config, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    attention = AttentionSpec.from_config(
        config, window=_window(config, index), qkv_bias=bias, out_bias=bias, qk_norm=True
    )
    return LayerSpec(attention, MlpSpec.from_config(config))


QWEN2 = Family("Qwen2ForCausalLM", _qwen2_layer, DEFAULTS)
QWEN3 = Family("Qwen3ForCausalLM", _qwen3_layer, {**DEFAULTS, "head_dim": 128})
