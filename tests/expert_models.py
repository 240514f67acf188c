"""Tiny random models of the families with experts, and their checkpoints with `quant_method: fp8`."""

import json
import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.tiny_models import save_tiny_model

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
    "tie_word_embeddings": True,
}
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
MODELS = {
    "qwen3_moe": ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
    "qwen3_moe-mixed": (
        "qwen3_moe",
        {**QWEN, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 24, "attention_bias": True}
        | {"hidden_act": "gelu_pytorch_tanh"},
    ),
    "mixtral": ("mixtral", {"sliding_window": 40, "shard_size": "300KB"}),
    "granite": ("granite", {**GRANITE, "mlp_bias": True, "attention_bias": True}),
    "granitemoe": ("granitemoe", {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 4}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 20},
    ),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        {**GEMMA4, **GEMMA4_MOE, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
WIDE = {
    "hidden_size": 256,
    "head_dim": 128,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [1],
    "initializer_range": 0.06,
}
"""A Qwen3-MoE with one dense layer, whose matrices two ranks can split along blocks of 128."""
PROJECTION = re.compile(r".*(_proj|\.w[123])\.weight")


def tiny_experts(folder, name, **overrides):
    model_type, options = MODELS[name]
    return save_tiny_model(folder, model_type, **{**options, **overrides})


def rewrite(folder, change=None, **config):
    """`change` edits the tensors in place, and the keys go into config.json."""
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def tiny_fp8(folder, block=(128, 128), scheme="dynamic"):
    """Quantized by the code of `transformers`. Blocks get unlike magnitudes, so that a wrong scale shows."""
    config = FineGrainedFP8Config(scheme, block, modules_to_not_convert=["lm_head"])
    maker = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        for name in [name for name in tensors if PROJECTION.fullmatch(name)]:
            gains = torch.rand([size // 128 for size in tensors[name].shape]) + 0.5
            tensors |= maker.convert({name: tensors[name] * gains.kron(torch.ones(128, 128))})
            if scheme == "static":
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.05)

    return rewrite(tiny_experts(folder, "qwen3_moe", **WIDE), quantize, quantization_config=config.to_dict())


def tiny_mxfp4(folder):
    """A gpt-oss whose experts are random bytes in OpenAI's layout. Four ranks get unequal shares of them."""

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, depth, width = tensors.pop(name).shape
            runs = experts, width, depth // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*runs, 16), dtype=torch.uint8)
            least = 122 if "gate_up" in name else 115  # Many of the activation's inputs reach its limit.
            tensors[f"{name}_scales"] = torch.randint(least, least + 5, runs, dtype=torch.uint8)

    tiny_experts(folder, "gpt_oss", intermediate_size=704)
    return rewrite(folder, quantize, quantization_config={"quant_method": "mxfp4"})
