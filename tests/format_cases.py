"""Tiny checkpoints in other programs' formats, each with an unquantized twin of the same values.

The packers here follow the formats' descriptions one code at a time. The makers' own can take their place.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.batch import prompt_state
from tests.engine_cases import PROMPTS, setup_for, tiny_checkpoint
from tests.expert_models import MODELS, PROJECTION, tiny_experts

TWIN = "twin"


def our_logits(folder, prompts=PROMPTS):
    setup = setup_for(folder)
    return TorchBackend(setup).forward(prompt_state(setup, prompts))


def plan_logits(folder, scratch, monkeypatch):
    """From the ONNX segments, run by ONNX Runtime."""
    setup = setup_for(folder)
    backend, _ = pytest.importorskip("tests.tensorrt_stand_in").stand_in_backend(setup, scratch, monkeypatch)
    return backend.forward(prompt_state(setup, PROMPTS))


def median_error(logits, expected):
    """Of the tokens, since now and then an FP8 input is rounded the other way."""
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


@torch.no_grad()
def reference_logits(model, prompts=PROMPTS):
    return torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in prompts])


def words(codes, order=range(8)):
    """Eight neighbours of each row in an int32, whose nibble `i` is neighbour `order[i]`."""
    codes = codes.numpy().astype(np.uint32)
    packed = sum(codes[:, which::8] << np.uint32(4 * nibble) for nibble, which in enumerate(order))
    return torch.from_numpy(packed.view(np.int32))


def pack_awq(codes, scales, zeros, group_of):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}


def pack_gptq_v2(codes, scales, zeros, group_of):
    return {"qweight": words(codes).T, "qzeros": words(zeros.T), "scales": scales.T, "g_idx": group_of.int()}


def pack_gptq(codes, scales, zeros, group_of):
    return pack_gptq_v2(codes, scales, zeros - 1, group_of)


def round_to_int4(weight, group_of, symmetric=False):
    """Codes, and `[out, groups]` scales and zeros."""
    groups = [weight[:, group_of == group] for group in range(group_of.max() + 1)]
    low, high = (
        torch.stack([extreme(each, 1) for each in groups], 1) for extreme in (torch.amin, torch.amax)
    )
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    codes = (weight / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 15)
    return codes, scales, zeros


def convert(folder, config, convert_weight, family="llama", skip=(), **overrides):
    """`convert_weight` gives a projection's stored tensors, and the matrix that they stand for."""
    make = tiny_experts if family in MODELS else tiny_checkpoint
    plain = load_file(make(folder / TWIN, family, shard_size="1GB", **overrides) / "model.safetensors")
    shutil.copytree(folder / TWIN, folder, dirs_exist_ok=True)
    stored = dict(plain)
    for name in [name.removesuffix(".weight") for name in plain if PROJECTION.fullmatch(name)]:
        if not name.endswith(skip):
            tensors, plain[f"{name}.weight"] = convert_weight(stored.pop(f"{name}.weight"))
            stored |= {f"{name}.{key}": tensor.contiguous().clone() for key, tensor in tensors.items()}
    for place, tensors in ((folder, stored), (folder / TWIN, plain)):
        save_file(tensors, place / "converted", {"format": "pt"})
        (place / "converted").replace(place / "model.safetensors")
    declare(folder, config)
    return folder


def declare(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "quantization_config": config}))


def int4_checkpoint(folder, config, pack, **options):
    def convert_weight(weight):
        inputs = weight.shape[1]
        # Projections of one input have one order, as they do under GPTQ.
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        group_of = shuffled if config.get("desc_act") else torch.arange(inputs)
        group_of = group_of // (inputs if config["group_size"] == -1 else config["group_size"])
        codes, scales, zeros = round_to_int4(weight, group_of, config.get("sym"))
        return pack(codes, scales, zeros, group_of), (codes - zeros[:, group_of]) * scales[:, group_of]

    return convert(folder, config, convert_weight, **options)


def tiny_awq(folder, group_size=32, pack=pack_awq, **options):
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "GEMM",
        "zero_point": True,
    }
    return int4_checkpoint(folder, config, pack, **options)


def tiny_gptq(folder, group_size=32, packing="gptq", desc_act=True, sym=False, pack=None, **options):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    pack = pack or (pack_gptq if packing == "gptq" else pack_gptq_v2)
    return int4_checkpoint(folder, {**config, "checkpoint_format": packing}, pack, **options)


def compressed_config(weights="channel", inputs="token"):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": weights, "dynamic": False},
        "input_activations": inputs and {**fp8, "strategy": inputs, "dynamic": inputs != "tensor"},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}


def tiny_compressed(folder, weights="channel", inputs="token", **options):
    def convert_weight(weight):
        peaks = weight.abs().amax(1, keepdim=True)
        scales = (peaks if weights == "channel" else peaks.max()[None]) / 448
        tensors = {"weight": (weight / scales).to(torch.float8_e4m3fn), "weight_scale": scales}
        if inputs == "tensor":
            tensors["input_scale"] = torch.tensor([0.05])
        return tensors, tensors["weight"].float() * scales

    return convert(folder, compressed_config(weights, inputs), convert_weight, **options)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
