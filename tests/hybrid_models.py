"""Tiny random Qwen3.5 models, and tiny models of any family beside a vision tower."""

import re
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.expert_models import rewrite
from tests.runtime.weights.test_fp8_method import rounded
from tests.tiny_models import byte_tokenizer, reference_model, save_tiny_model

DENSE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "initializer_range": 0.1,
}
MOE = {
    **DENSE,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TOWERS = {
    "qwen3_5": {**_QWEN_TOWER, "num_position_embeddings": 4},
    "qwen3_5_moe": {**_QWEN_TOWER, "num_position_embeddings": 4},
    "gemma3": {**_TOWER, "image_size": 32, "patch_size": 2},
    "gemma4": {**_TOWER, "num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    "mistral3": {**_TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 28},
}


def tiny_hybrid(folder, *, moe=False, **overrides):
    """Its heads remember from a few tokens to hundreds. As `transformers` draws them, they forget at once."""
    model_type, options = ("qwen3_5_moe_text", MOE) if moe else ("qwen3_5_text", DENSE)
    file = save_tiny_model(folder, model_type, **{**options, **overrides}) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, -1, len(tensor)))
        elif name.endswith("conv1d.weight"):
            tensor.normal_(std=0.5)
        elif name.endswith(("mlp.gate.weight", "shared_expert_gate.weight")):
            tensor.normal_(std=0.2)
    save_file(tensors, file, {"format": "pt"})
    return folder


def tiny_hybrid_in_blocks(folder):
    """Quantized by the code of `transformers`. Two ranks can split its matrices along the blocks."""
    config = FineGrainedFP8Config("dynamic", (128, 128), modules_to_not_convert=["lm_head"])
    maker = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"_proj(_qkv|_z)?\.weight", name)]:
            gains = torch.rand([size // 128 for size in tensors[name].shape]) + 0.5
            tensors |= maker.convert({name: tensors[name] * gains.kron(torch.ones(128, 128))})

    sizes = dict.fromkeys(["hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim"], 128)
    sizes |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "num_experts": 3}
    return rewrite(tiny_hybrid(folder, moe=True, **sizes), quantize, quantization_config=config.to_dict())


def rounding_inputs_by_block():
    """In `transformers`. The matrices that stay unquantized are the head and those with few rows."""

    def rounding(x, weight, bias=None, linear=F.linear):
        is_fp8 = len(weight) % 128 == 0
        return linear(rounded(x, "dynamic", 128) if is_fp8 else x, weight, bias)

    return patch.object(F, "linear", rounding)


def with_vision_tower(text_folder, folder, model_type, **save_options):
    """Saves the text model inside the wrapper of `transformers`, and returns that wrapper."""
    text = reference_model(text_folder)
    config = AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=TOWERS[model_type],
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, **save_options)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()
