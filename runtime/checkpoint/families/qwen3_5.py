"""Qwen3.5 and 3.6: delta nets in most layers, and in the rest attention with a gate and a partial RoPE."""

from collections.abc import Callable
from typing import Any

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import BlockSpec, LayerSpec, MixerSpec
from llmctl.runtime.checkpoint.blocks.delta_net import DeltaNetSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.blocks.shared_expert import SharedExpertSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.wrapped import PREFIXES
from llmctl.runtime.checkpoint.keys import FULL, Config, layer_type, size
from llmctl.runtime.checkpoint.rope import Rope

LINEAR = "linear_attention"
DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def _mixer(config: Config, index: int) -> MixerSpec:
    """The RoPE's `mrope_section` is for an image's axes. Text has the same position on all of them."""
    usual = LINEAR if (index + 1) % size(config, "full_attention_interval", 4) else FULL
    if layer_type(config, index, usual, (FULL, LINEAR)) == LINEAR:
        return DeltaNetSpec.from_config(config)
    rope, bias = (
        Rope.from_config(config, size(config, "head_dim"), partial=True),
        bool(config.get("attention_bias")),
    )
    return AttentionSpec.from_config(
        config, rope=rope, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True
    )


def _experts(config: Config) -> BlockSpec:
    shared_size = size(config, "shared_expert_intermediate_size")
    return SharedExpertSpec.from_config(config, "moe_intermediate_size", shared_size=shared_size)


def _family(architecture: str, feed_forward: Callable[[Config], BlockSpec], **defaults: Any) -> Family:
    return Family(
        architecture,
        lambda config, index: LayerSpec(_mixer(config, index), feed_forward(config)),
        {**DEFAULTS, **defaults},
        extras=lambda config: {"norm_offset": 1.0, "ships_mtp": True},
        prefixes=PREFIXES,
    )


QWEN3_5 = _family("Qwen3_5ForCausalLM", MlpSpec.from_config)
QWEN3_5_MOE = _family(
    "Qwen3_5MoeForCausalLM",
    _experts,
    hidden_size=2048,
    num_hidden_layers=40,
    num_key_value_heads=2,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
