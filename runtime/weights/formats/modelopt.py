"""Reading ModelOpt's exports: FP8, NVFP4, INT4 by AWQ, and mixtures of them."""

from dataclasses import replace

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.formats.modelopt import MixedStorage
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.formats.codes import (
    blocks_of,
    read_codes,
    read_fp8,
    read_nvfp4,
    read_static_fp8,
    regular_groups,
)
from llmctl.runtime.weights.fp8_groups import block_counts
from llmctl.runtime.weights.fp8_linear import ChannelLinear
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    if f"{part.name}.weight_scale" not in tensors:
        return None
    scheme = storage.of(part.name) if isinstance(storage, MixedStorage) else storage
    if scheme is None:
        raise InputError(
            f"{part.name} has a weight_scale, but quantized_layers does not say how it is stored"
        )
    if scheme.algo == "fp8":
        return _read_fp8(scheme, tensors, part)
    if scheme.algo == "nvfp4":
        return read_nvfp4(tensors, part, f"{part.name}.weight", tensors.scale(f"{part.name}.weight_scale_2"))
    return _read_int4(scheme, tensors, part, dtype)


def _read_fp8(storage: Storage, tensors: Tensors, part: Part) -> Linear:
    """Blocks are declared as weight-only. As in vLLM, their inputs are rounded in groups all the same."""
    name = f"{part.name}.weight_scale"
    if storage.granularity == "tensor":
        return read_static_fp8(tensors, part)
    if storage.granularity == "channel":
        scales = tensors.read(name, part.shape[:1], (part.rows,))
        return ChannelLinear(part.name, read_fp8(tensors, part), scales=scales.float())
    (down, across), (rows, columns) = block_counts(*part.shape), blocks_of(part)
    scales = tensors.read(name, (down, 1, across, 1), (rows, slice(None), columns))[:, 0, :, 0]
    return BlockLinear(part.name, read_fp8(tensors, part), scales=scales.float())


def _read_int4(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear:
    """The codes are signed, and a byte holds two rows, the first in its low half."""
    name, (rows, columns) = part.name, part.shape
    codes = read_codes(tensors, f"{name}.weight", part.shape, (part.rows, part.columns), 0, (0, 1)) ^ 8
    groups, group_of = regular_groups(storage, part, codes.device)
    scales = tensors.read(f"{name}.weight_scale", (rows, storage.groups(columns)), (part.rows, groups)).T
    linear = Int4Linear.pack(name, codes, scales, scales.new_full(scales.shape, 8), group_of, dtype)
    if f"{name}.pre_quant_scale" not in tensors:
        return linear
    smoothing = tensors.read(f"{name}.pre_quant_scale", (columns,), (part.columns,))
    return replace(linear, smoothing=smoothing.to(dtype))
