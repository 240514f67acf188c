"""Granite and Granite-MoE: Llama's and Mixtral's layers, with four constant multipliers."""

from dataclasses import replace
from typing import Any

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.llama import DEFAULTS
from llmctl.runtime.checkpoint.keys import FULL, Config, layer_type, positive

MOE_DEFAULTS = {**DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2}


def _attention(config: Config, index: int) -> AttentionSpec:
    """`attention_multiplier` takes the place of the usual `head_dim ** -0.5`."""
    layer_type(config, index, FULL, known=[FULL])
    bias = bool(config.get("attention_bias"))
    spec = AttentionSpec.from_config(config, qkv_bias=bias, out_bias=bias)
    return replace(spec, query_gain=positive(config, "attention_multiplier") * spec.head_dim**0.5)


def _dense_layer(config: Config, index: int) -> LayerSpec:
    return LayerSpec(
        _attention(config, index), MlpSpec.from_config(config, bias=bool(config.get("mlp_bias")))
    )


def _experts_layer(config: Config, index: int) -> LayerSpec:
    return LayerSpec(_attention(config, index), ExpertsSpec.from_config(config, module="block_sparse_moe"))


def _extras(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": positive(config, "embedding_multiplier"),
        "residual_scale": positive(config, "residual_multiplier"),
        "logit_scale": 1 / positive(config, "logits_scaling"),
    }


GRANITE = Family("GraniteForCausalLM", _dense_layer, DEFAULTS, _extras)
GRANITE_MOE = Family("GraniteMoeForCausalLM", _experts_layer, MOE_DEFAULTS, _extras)
