"""Qwen3-MoE: Qwen3's attention, and experts in all layers or in some."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec, count_key
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config, size, uniform_window

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def _has_experts(config: Config, index: int) -> bool:
    if config[count_key(config)] == 0 or index in (config.get("mlp_only_layers") or ()):
        return False
    return (index + 1) % size(config, "decoder_sparse_step", 1) == 0


def _layer(config: Config, index: int) -> LayerSpec:
    """Unlike Qwen3's, its window holds in every layer: `transformers` does not read `max_window_layers`."""
    slides = bool(config.get("use_sliding_window")) and config["sliding_window"] is not None
    window, bias = uniform_window(config, index, slides), bool(config.get("attention_bias"))
    attention = AttentionSpec.from_config(config, window=window, qkv_bias=bias, out_bias=bias, qk_norm=True)
    if not _has_experts(config, index):
        return LayerSpec(attention, MlpSpec.from_config(config))
    renormalize = bool(config.get("norm_topk_prob"))
    return LayerSpec(
        attention, ExpertsSpec.from_config(config, "moe_intermediate_size", renormalize=renormalize)
    )


QWEN3_MOE = Family("Qwen3MoeForCausalLM", _layer, DEFAULTS)
