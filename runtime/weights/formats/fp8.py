"""Reading checkpoints with `quant_method: fp8`."""

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.fp8 import Fp8MethodStorage
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.formats.codes import blocks_of, read_fp8
from llmctl.runtime.weights.fp8_groups import block_counts
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors


def read(storage: Fp8MethodStorage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    """Makers name the scales in two ways. Despite its name, `weight_scale_inv` multiplies the codes too."""

    def stored(*spellings: str) -> str | None:
        return next((name for each in spellings if (name := f"{part.name}.{each}") in tensors), None)

    if (name := stored("weight_scale_inv", "weight_scale")) is None:
        return None
    weight = read_fp8(tensors, part)
    if storage.granularity == "block":
        scales = tensors.read(name, block_counts(*part.shape), blocks_of(part))
        return BlockLinear(part.name, weight, scales=scales.float())
    if storage.dynamic:
        scales = weight.new_full((len(weight),), tensors.scale(name), dtype=torch.float32)
        return ChannelLinear(part.name, weight, scales=scales)
    input_scale = tensors.scale(stored("activation_scale") or f"{part.name}.input_scale")
    return Fp8Linear(part.name, weight, None, input_scale, tensors.scale(name))
