"""gpt-oss: attention with learned sinks and a window in every other layer, and experts with biases."""

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.clamped_experts import ClampedExpertsSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config, positive, window

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _with_yarn(config: Config) -> Config:
    """A config that names no scaling has this one, even if it says null."""
    return {**config, "rope_parameters": config.get("rope_parameters") or YARN}


def _layer(config: Config, index: int) -> LayerSpec:
    if (alpha := config["swiglu_alpha"]) != DEFAULTS["swiglu_alpha"]:
        raise InputError(f"swiglu_alpha is {alpha!r}, but llmctl runs only {DEFAULTS['swiglu_alpha']}")
    size, bias = window(config, index, slides=index % 2 == 0), bool(config["attention_bias"])
    return LayerSpec(
        AttentionSpec.from_config(config, window=size, qkv_bias=bias, out_bias=bias, learned_sinks=True),
        ClampedExpertsSpec.from_config(config, limit=positive(config, "swiglu_limit")),
    )


GPT_OSS = Family("GptOssForCausalLM", _layer, DEFAULTS, text_config=_with_yarn)
