"""Finishing an AWQ export: one more smoothing is folded away, and all that moved is recorded for adapters."""

import json

import torch
from safetensors.torch import load_file, save_file

from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import INDEX, RESCALING_FILE
from llmctl.runtime.host.files import read_json, replacing
from llmctl.runtime.weights.tensors import open_tensors

CPU = torch.device("cpu")


def finish_awq(original: Checkpoint, export: Checkpoint) -> None:
    save_file(
        {**_moved_into_norms(original, export), **_move_into_up(export)}, export.folder / RESCALING_FILE
    )


def _moved_into_norms(original: Checkpoint, export: Checkpoint) -> dict[str, torch.Tensor]:
    """From the norms as they are stored, so that their rounding is accounted for too."""
    config, both = original.config, [open_tensors(checkpoint, CPU) for checkpoint in (original, export)]
    moved: dict[str, torch.Tensor] = {}
    for layer in range(config.num_layers):
        for norm, block in zip(config.layers[layer].norms, config.layers[layer].blocks, strict=True):
            key = next(iter(block.gemms))
            name = f"model.layers.{layer}.{norm}.weight"
            before, after = (
                each.read(name, (config.hidden_size,)).float() + config.norm_offset for each in both
            )
            factors = torch.where((before == 0) | (after == 0), 1.0, after / before)
            moved |= {f"{part.name}.input": factors.clone() for part in original.parts(layer, key)}
    return moved


def _move_into_up(export: Checkpoint) -> dict[str, torch.Tensor]:
    """The MLP's activation is linear in up's output, so up's scales can carry down's smoothing.

    That changes no code, and saves each layer a pass over its widest activation.
    """
    stored, config = open_tensors(export, CPU), export.config
    moved, factors, folded = {}, {}, set()
    for layer in range(config.num_layers):
        up, down = (export.parts(layer, key)[-1].name for key in ("gate_up", "down"))
        if f"{up}.weight_scale" not in stored or f"{down}.pre_quant_scale" not in stored:
            continue  # One of them is excluded.
        smoothing = stored.read(
            f"{down}.pre_quant_scale", (config.layers[layer].gemms["down"].depth,)
        ).float()
        moved[f"{up}.output"], moved[f"{down}.input"] = smoothing.clone(), smoothing.clone()
        factors[f"{up}.weight_scale"], factors[f"{up}.bias"] = smoothing[:, None], smoothing
        folded.add(f"{down}.pre_quant_scale")
    for file in export.weight_files():
        tensors = {
            name: (tensor * factors[name]).to(tensor.dtype) if name in factors else tensor
            for name, tensor in load_file(file).items()
            if name not in folded
        }
        with replacing(file) as partial:
            save_file(tensors, partial, {"format": "pt"})
    index_file = export.folder / INDEX
    if index := read_json(index_file, required=False):
        index["weight_map"] = {name: file for name, file in index["weight_map"].items() if name not in folded}
        index_file.write_text(json.dumps(index, indent=2))
    return moved
