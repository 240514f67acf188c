"""Gemma 4: wider heads in the full layers, normed values, a scalar on each layer, and maybe experts."""

from dataclasses import replace
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import BranchSpec, LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.blocks.scaled_experts import ScaledExpertsSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.gemma3 import NORMS
from llmctl.runtime.checkpoint.families.wrapped import PREFIXES
from llmctl.runtime.checkpoint.keys import FULL, SLIDING, Config, positive, window

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
OF_SMALL_MODELS = {
    "hidden_size_per_layer_input": "per-layer embeddings",
    "num_kv_shared_layers": "layers that share keys and values",
}
HEAD_KEYS = ("head_dim", "num_key_value_heads")


def _heads(config: Config, index: int, slides: bool) -> Config:
    """What a layer overrides. `transformers` saves as `per_layer_config` what Google's keys say."""
    if "per_layer_config" in config:
        own = {int(layer): keys for layer, keys in (config["per_layer_config"] or {}).items()}.get(index, {})
        if other := own.keys() - HEAD_KEYS:
            raise InputError(f"per_layer_config sets {min(other)}, but only {' and '.join(HEAD_KEYS)} apply")
        return own
    if slides:
        return {}
    shared = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    kv_heads = shared or config["num_key_value_heads"]
    return {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads}


def _rope(config: Config, kind: str) -> Config:
    if not isinstance(own := (config.get("rope_parameters") or ROPES).get(kind), dict):
        raise InputError(f"rope_parameters has no entry for {kind}")
    return {"rope_parameters": own}


def _attention(config: Config, index: int) -> AttentionSpec:
    """Scores are not scaled. `transformers` makes the last layer a full one, whatever `layer_types` says."""
    size = window(config, index, slides=(index + 1) % 6 > 0) * (index + 1 < config["num_hidden_layers"])
    bias = bool(config.get("attention_bias"))
    spec = AttentionSpec.from_config(
        {**config, **_heads(config, index, size > 0), **_rope(config, SLIDING if size else FULL)},
        window=size,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        v_norm=True,
        k_as_v=bool(config.get("attention_k_eq_v")) and not size,
    )
    return replace(spec, query_gain=spec.head_dim**0.5)


def _layer(config: Config, index: int) -> LayerSpec:
    mlp = MlpSpec.from_config(config, "hidden_activation")
    layer = LayerSpec(_attention(config, index), mlp, *NORMS, scalar="layer_scalar")
    if not config.get("enable_moe_block"):
        return layer
    experts = ScaledExpertsSpec.from_config(
        config, "moe_intermediate_size", "top_k_experts", module="", gelu=mlp.gelu
    )
    branch = BranchSpec(mlp, layer.norms[1], ("post_feedforward_layernorm_2", "post_feedforward_layernorm_1"))
    return replace(layer, feed_forward=experts, norms=(layer.norms[0], experts.norm), branch=branch)


def _extras(config: Config) -> dict[str, Any]:
    for key, feature in OF_SMALL_MODELS.items():
        if config.get(key):
            raise InputError(
                f"{key} is {config[key]!r}, but llmctl does not run {feature}, which Gemma 4 E2B and E4B "
                "have; it runs the 31B and the 26B-A4B"
            )
    if config.get("use_bidirectional_attention") == "all":  # `vision` leaves text causal.
        raise InputError("use_bidirectional_attention is 'all', but llmctl runs only causal attention")
    capped = config.get("final_logit_softcapping") is not None
    return {
        "embedding_scale": config["hidden_size"] ** 0.5,
        "logit_cap": positive(config, "final_logit_softcapping") if capped else 0.0,
    }


GEMMA4 = Family("Gemma4ForCausalLM", _layer, DEFAULTS, _extras, prefixes=PREFIXES, refused=("rope_scaling",))
