"""Qwen2, which biases its queries, keys and values, and Qwen3, which norms its queries and keys."""

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import FULL, SLIDING, Config, layer_type, window

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _window(config: Config, index: int) -> int:
    if config.get("use_sliding_window") and config["sliding_window"] is not None:
        return window(config, index, not config.get("layer_types") and index >= config["max_window_layers"])
    if layer_type(config, index, FULL) == SLIDING:
        raise InputError(f"layer_types has {SLIDING!r}, which needs use_sliding_window and sliding_window")
    return 0


def _with_kv_heads(config: Config) -> Config:
    """`transformers` assumes 32, where that can work."""
    return (
        {"num_key_value_heads": 32, **config} if config.get("num_attention_heads", 32) % 32 == 0 else config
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


QWEN2 = Family("Qwen2ForCausalLM", _qwen2_layer, DEFAULTS, text_config=_with_kv_heads)
QWEN3 = Family("Qwen3ForCausalLM", _qwen3_layer, {**DEFAULTS, "head_dim": 128}, text_config=_with_kv_heads)
