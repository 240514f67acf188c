"""Gemma 3: norms on both sides of each block, scaled embeddings, and a RoPE for each kind of layer."""

from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.wrapped import PREFIXES
from llmctl.runtime.checkpoint.keys import FULL, SLIDING, Config, refuse, window
from llmctl.runtime.checkpoint.rope import context_length

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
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
    "eos_token_id": 1,
}
NORMS = (
    ("input_layernorm", "pre_feedforward_layernorm"),
    ("post_attention_layernorm", "post_feedforward_layernorm"),
)
"""Before the two blocks, and after them."""


def _with_rope(config: Config, slides: bool) -> Config:
    """Windowed and full layers each have their own, nested by kind or in the older flat keys."""
    nested, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if flat := nested.keys() - {FULL, SLIDING}:
        raise InputError(f"rope_parameters has {min(flat)}, which belongs under {FULL} or {SLIDING} there")
    if slides:
        own = {"rope_theta": config["rope_local_base_freq"], **(nested.get(SLIDING) or {})}
    elif scaling.get("type", "default") != "default" and "rope_type" not in scaling:
        raise InputError("rope_scaling has `type`, which transformers ignores for Gemma; name it `rope_type`")
    else:
        own = {**(nested.get(FULL) or {}), **scaling}
    return {**config, "rope_parameters": own, "rope_scaling": None, "original_max_position_embeddings": None}


def _layer(config: Config, index: int) -> LayerSpec:
    slides = not config.get("layer_types") and (index + 1) % config["sliding_window_pattern"] > 0
    size = window(config, index, slides)
    bias = bool(config.get("attention_bias"))
    attention = AttentionSpec.from_config(
        _with_rope(config, size > 0),
        window=size,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        query_gain=(config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
    )
    return LayerSpec(attention, MlpSpec.from_config(config, "hidden_activation"), *NORMS)


def _extras(config: Config) -> dict[str, Any]:
    refuse(config, "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    return {
        "norm_offset": 1.0,
        "embedding_scale": config["hidden_size"] ** 0.5,
        # Gemma's max_position_embeddings already counts its linear scaling.
        "max_positions": context_length(_with_rope(config, slides=False), stretching=["yarn"]),
    }


GEMMA3 = Family("Gemma3ForCausalLM", _layer, DEFAULTS, _extras, prefixes=PREFIXES)
