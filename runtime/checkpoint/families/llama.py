"""Llama 2 and 3, and the many models that are saved as one, such as SmolLM2."""

from llmctl.runtime.checkpoint.blocks.attention import AttentionSpec
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec
from llmctl.runtime.checkpoint.families.base import Family
from llmctl.runtime.checkpoint.keys import Config


def _layer(config: Config, index: int) -> LayerSpec:
    bias = bool(config.get("attention_bias"))
    return LayerSpec(
        AttentionSpec.from_config(config, qkv_bias=bias, out_bias=bias),
        MlpSpec.from_config(config, bias=bool(config.get("mlp_bias"))),
    )


LLAMA = Family("LlamaForCausalLM", _layer, {"max_position_embeddings": 2048})
