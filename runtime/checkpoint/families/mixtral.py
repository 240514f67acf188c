"""Mixtral: Mistral's attention, and experts in every layer."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.families.mistral import DEFAULTS as MISTRAL_DEFAULTS
from llmctl.runtime.checkpoint.keys import Config, uniform_window

DEFAULTS = {
    **MISTRAL_DEFAULTS,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def _layer(config: Config, index: int) -> LayerSpec:
    window = uniform_window(config, index, config["sliding_window"] is not None)
    return LayerSpec(
        AttentionSpec.from_config(config, window=window),
        ExpertsSpec.from_config(config, module="block_sparse_moe"),
    )


MIXTRAL = Family("MixtralForCausalLM", _layer, DEFAULTS)
