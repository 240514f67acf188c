"""Tiny checkpoints and engines for the tests of the builder and the `tensorrt` back end."""

import json

import torch
from safetensors.torch import load_file, save_file

from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.probes import probe_setup
from tests.tiny_models import VOCAB, reference_model, save_tiny_model

BUILD = {"max_batch_size": 8, "max_num_tokens": 128, "max_seq_len": 256, "tokens_per_block": 16}
PROMPTS = [[5, 9, 200, 31, 7, 64, 12], list(range(40, 61)), [3, 3]]
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
}


def tiny_checkpoint(folder, family="llama", *, fp8=False, **overrides):
    save_tiny_model(folder, family, **{**FAMILIES[family], **overrides})
    if fp8:
        _to_fp8(folder)
    return folder


def _to_fp8(folder):
    """ModelOpt's format without its seconds of start-up. The parts of a fused GEMM get unlike scales."""
    model, tensors = reference_model(folder), load_file(folder / "model.safetensors")
    for index, (name, module) in enumerate(model.named_modules()):
        if not name.endswith("_proj"):
            continue
        scale = module.weight.detach().abs().max() / 448 * (1 + index % 3)
        tensors[f"{name}.weight"] = (module.weight.detach() / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale"] = scale

        def measure(module, inputs, output, name=name):
            tensors[f"{name}.input_scale"] = inputs[0].abs().max() / 448
            if name.endswith(("k_proj", "v_proj")):
                tensors[f"{name}.{name[-6]}_scale"] = output.abs().max() / 224

        module.register_forward_hook(measure)
    with torch.no_grad():
        model(torch.arange(VOCAB)[None])
    save_file(tensors, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    formats = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": formats}))


def tiny_int4(folder, family="llama", group_size=32, **overrides):
    """ModelOpt's INT4 format without its search. It rounds to the nearest, after a random smoothing."""
    tensors = load_file(tiny_checkpoint(folder, family, **overrides) / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[f"{name}.weight"]
        if name.endswith(("o_proj", "down_proj")):
            tensors[f"{name}.pre_quant_scale"] = torch.rand(weight.shape[1]) + 0.5
            weight = weight / tensors[f"{name}.pre_quant_scale"]
        groups = weight.unflatten(1, (-1, group_size))
        scales = tensors[f"{name}.weight_scale"] = groups.abs().amax(2) / 7
        codes = (groups / scales[..., None]).round().flatten(1).to(torch.int8).view(torch.uint8)
        tensors[f"{name}.weight"] = codes[0::2] & 15 | codes[1::2] << 4
    save_file(tensors, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    formats = {"quant_algo": "W4A16_AWQ", "group_size": group_size}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": formats}))
    return folder


def recipe_for(folder, build=None, **options):
    return Recipe.from_dict({"model": str(folder), "build": {**BUILD, **(build or {})}, **options})


def setup_for(checkpoint, dtype=torch.float32, device="cpu"):
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint.open(checkpoint)
    limits = Limits.resolve(checkpoint.config, recipe_for("tiny").build)
    return probe_setup(checkpoint, torch.device(device), dtype, limits)
