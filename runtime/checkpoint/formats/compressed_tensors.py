"""FP8 in compressed-tensors form, as llm-compressor writes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage

if TYPE_CHECKING:
    import torch

    from llmctl.runtime.checkpoint.folder import Part
    from llmctl.runtime.weights.linear import Linear
    from llmctl.runtime.weights.tensors import Tensors

WEIGHTS = {"FP8 per tensor": False, "FP8 per channel": True}
INPUTS = {"FP8 per tensor": False, "dynamic FP8 per token": True}


@dataclass(frozen=True, kw_only=True)
class Fp8Storage(Storage):
    per_channel: bool
    per_token: bool


def declare(config: dict[str, Any]) -> Storage | None:
    """A checkpoint without groups has quantized only its cache."""
    groups = list((config.get("config_groups") or {}).values())
    schemes = {tuple(_kind(group.get(key)) for key in ("weights", "input_activations")) for group in groups}
    packing = config.get("format", "float-quantized")
    strange = [scheme for scheme in sorted(schemes) if scheme[0] not in WEIGHTS or scheme[1] not in INPUTS]
    for refused, variant in (
        (strange, "with {} weights and {} inputs".format(*strange[0]) if strange else ""),
        (len(schemes) > 1, "with several schemes"),
        (schemes and packing not in ("float-quantized", "naive-quantized"), f"in the {packing} format"),
        (any(group.get("output_activations") for group in groups), "with quantized outputs"),
        ((config.get("sparsity_config") or {}).get("format", "dense") != "dense", "with sparse storage"),
        (config.get("transform_config"), "with transforms"),
    ):
        if refused:
            raise InputError(
                f"compressed-tensors {variant} is not supported, only FP8 weights per tensor or channel "
                "with FP8 inputs, static per tensor or dynamic per token"
            )
    if not schemes:
        return None
    weights, inputs = schemes.pop()
    return Fp8Storage("compressed-tensors", "fp8", per_channel=WEIGHTS[weights], per_token=INPUTS[inputs])


def _kind(arguments: dict[str, Any] | None) -> str:
    if not arguments:
        return "unquantized"
    number = f"{'FP' if arguments.get('type') == 'float' else 'INT'}{arguments.get('num_bits', 8)}"
    words = ["dynamic"] * bool(arguments.get("dynamic")) + ["asymmetric"] * (
        arguments.get("symmetric") is False
    )
    return " ".join([*words, number, "per", arguments.get("strategy") or "tensor"])


def read(storage: Fp8Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    import torch

    from llmctl.runtime.weights.channels import ChannelLinear
    from llmctl.runtime.weights.formats.codes import read_fp8, read_static_fp8

    name = f"{part.name}.weight_scale"
    if name not in tensors:
        return None
    if not (storage.per_channel or storage.per_token):
        return read_static_fp8(tensors, part)
    weight = read_fp8(tensors, part)
    if storage.per_channel:
        scales = tensors.read(name, (part.shape[0], 1), (part.rows,)).flatten().float()
    else:
        scales = torch.full((len(weight),), tensors.scale(name), device=weight.device)
    input_scale = None if storage.per_token else tensors.scale(f"{part.name}.input_scale")
    return ChannelLinear(part.name, weight, input_scale=input_scale, scales=scales)
