"""Reading FP8 weights in the compressed-tensors format."""

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.compressed_tensors import Fp8Storage
from llmctl.runtime.weights.formats.codes import (
    read_fp8,
    read_static_fp8,
)
from llmctl.runtime.weights.fp8_linear import ChannelLinear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors


def read(storage: Fp8Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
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
