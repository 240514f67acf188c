"""Reading FP8, INT4 and NVFP4 weights in the compressed-tensors format."""

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.formats.compressed_tensors import Fp8Storage, Int4Storage
from llmctl.runtime.weights.formats.codes import (
    listed_groups,
    read_codes,
    read_fp8,
    read_nvfp4,
    read_static_fp8,
    regular_groups,
)
from llmctl.runtime.weights.fp8_linear import ChannelLinear
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    name = f"{part.name}.weight_scale"
    if name not in tensors:
        return None
    if isinstance(storage, Int4Storage):
        return _read_int4(storage, tensors, part, dtype)
    if not isinstance(storage, Fp8Storage):  # The global scale divides, where ModelOpt's multiplies.
        scale = 1 / tensors.scale(f"{part.name}.weight_global_scale")
        return read_nvfp4(tensors, part, f"{part.name}.weight_packed", scale)
    if not (storage.per_channel or storage.per_token):
        return read_static_fp8(tensors, part)
    weight = read_fp8(tensors, part)
    if storage.per_channel:
        scales = tensors.read(name, (part.shape[0], 1), (part.rows,)).flatten().float()
    else:
        scales = torch.full((len(weight),), tensors.scale(name), device=weight.device)
    input_scale = None if storage.per_token else tensors.scale(f"{part.name}.input_scale")
    return ChannelLinear(part.name, weight, input_scale=input_scale, scales=scales)


def _read_int4(storage: Int4Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear:
    """Codes and zeros are stored plus 8. A word holds eight inputs' codes, or eight outputs' zeros."""
    name, shape = f"{part.name}.weight", (part.shape[0], storage.groups(part.shape[1]))
    codes = read_codes(tensors, f"{name}_packed", part.shape, (part.rows, part.columns), 1, range(8))
    if storage.desc_act or f"{name}_g_idx" in tensors:
        groups, group_of = listed_groups(storage, tensors, f"{name}_g_idx", part)
    else:
        groups, group_of = regular_groups(storage, part, codes.device)
    scales = tensors.read(f"{name}_scale", shape, (part.rows, groups))
    if storage.symmetric:
        zeros = torch.full_like(scales, 8)
    else:
        zeros = read_codes(tensors, f"{name}_zero_point", shape, (part.rows, groups), 0, range(8))
    return Int4Linear.pack(part.name, codes, scales.T, zeros.T, group_of, dtype)
