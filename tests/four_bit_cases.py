"""Tiny NVFP4 and W4A16 checkpoints that ModelOpt and compressed-tensors wrote, each with a twin.

The twin holds what the maker's own code says that the weights stand for.
"""

import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl.quant import modelopt_steps
from llmctl.runtime.checkpoint.folder import Checkpoint
from tests.expert_models import PROJECTION
from tests.format_cases import TWIN

STACKED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def modelopt_export(folder, source, preset, fp8=(), head=False):
    """`fp8` has patterns of the modules that are FP8 instead, which makes it MIXED_PRECISION."""
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = modelopt_steps.load_model(Checkpoint.open(source), torch.float32, torch.device("cpu"))
    config = copy.deepcopy(getattr(mtq, preset))
    config["quant_cfg"] += [{"quantizer_name": "lm_head.weight_quantizer", "enable": True}] * head
    for pattern in fp8:
        for kind in ("weight", "input"):
            config["quant_cfg"].append(
                {"quantizer_name": f"{pattern}.{kind}_quantizer", "cfg": {"num_bits": (4, 3)}}
            )
    with torch.no_grad():
        mtq.quantize(model, config, lambda model: model(torch.arange(256)[None]))
    modelopt_steps.export(model, torch.float32, folder)
    stored, plain = load_file(folder / "model.safetensors"), {}
    for name, tensor in stored.items():
        if f"{name}_scale_2" in stored:
            packed = NVFP4QTensor((len(tensor), 2 * tensor.shape[1]), torch.float32, tensor)
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            plain[name] = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif not re.search(r"(weight|input)_scale", name):
            plain[name] = tensor.float() * stored.get(f"{name}_scale", 1)
    for name, tensor in load_file(source / "model.safetensors").items():
        module, _, gemm = name.rpartition(".")
        if gemm in STACKED:  # `transformers` reads Gemma's experts only so.
            rows = [
                plain.pop(f"{module}.{at}.{part}_proj.weight")
                for at in range(len(tensor))
                for part in STACKED[gemm]
            ]
            plain[name] = torch.cat(rows).view_as(tensor)
    shutil.copytree(source, folder / TWIN)
    save_file(plain, folder / TWIN / "model.safetensors", {"format": "pt"})
    return folder


def compressed_export(folder, source, group):
    """It quantizes only `nn.Linear`, so each stored matrix becomes one, as in llm-compressor."""
    theirs = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    plain = load_file(source / "model.safetensors")
    names = [name for name in plain if PROJECTION.fullmatch(name)]
    modules = torch.nn.Sequential(*(torch.nn.Linear(*plain[name].T.shape, bias=False) for name in names))
    apply_quantization_config(modules.requires_grad_(False), QuantizationConfig(config_groups=group))
    for name, module in zip(names, modules, strict=True):
        module.weight.data, arguments, whole = plain[name], module.quantization_scheme.weights, None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = whole = generate_gparam(*module.weight.aminmax())
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.fill_(100)
        extremes = module.weight.unflatten(1, (module.weight_scale.shape[1], -1)).aminmax(dim=2)
        module.weight_scale.data, zeros = calculate_qparams(*extremes, arguments, whole)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros
        plain[name] = forward_quantize(module, module.weight, "weight", arguments)
    compressor = theirs.ModelCompressor.from_pretrained_model(modules)
    compressor.compress_model(modules)
    stored = {name: tensor for name, tensor in plain.items() if name not in names}
    for name, module in zip(names, modules, strict=True):
        stored |= {
            name.removesuffix("weight") + key: each.contiguous() for key, each in module.state_dict().items()
        }
    for place, tensors in ((folder, stored), (folder / TWIN, plain)):
        shutil.copytree(source, place)
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return folder
