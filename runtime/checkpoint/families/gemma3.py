"""Gemma 3: norms on both sides of each block, scaled embeddings, and a RoPE for each kind of layer."""

from typing import Any

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import FULL, SLIDING, Config, refuse, window

DEFAULTS = {
    "vocab_size": 262208,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


def _with_rope(config: Config, slides: bool) -> Config:
    """Windowed and full layers each have their own, nested by kind or in the older flat keys."""
    nested = (config.get("rope_parameters") or {}).get(SLIDING if slides else FULL)
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None} if slides else {}
    return {**config, **local, "rope_parameters": nested}


def _layer(config: Config, index: int) -> LayerSpec:
    size = window(config, index, (index + 1) % config["sliding_window_pattern"] > 0)
    bias = bool(config.get("attention_bias"))
    attention = AttentionSpec.from_config(
        _with_rope(config, size > 0),
        window=size,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        query_gain=(config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
    )
    return LayerSpec(
        attention,
        MlpSpec.from_config(config, "hidden_activation"),
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )


def _extras(config: Config) -> dict[str, Any]:
    refuse(config, "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    return {"norm_offset": 1.0, "embedding_scale": config["hidden_size"] ** 0.5}


GEMMA3 = Family("Gemma3ForCausalLM", _layer, DEFAULTS, _extras)
