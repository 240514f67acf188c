"""Reading ModelOpt's exports: FP8, and INT4 by AWQ."""

from dataclasses import replace

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.weights.formats.codes import (
    read_codes,
    read_static_fp8,
    regular_groups,
)
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    """INT4 codes are signed, and a byte holds two rows, the first in its low half."""
    name, (rows, columns) = part.name, part.shape
    if f"{name}.weight_scale" not in tensors:
        return None
    if storage.algo == "fp8":
        return read_static_fp8(tensors, part)
    codes = read_codes(tensors, f"{name}.weight", part.shape, (part.rows, part.columns), 0, (0, 1)) ^ 8
    groups, group_of = regular_groups(storage, part, codes.device)
    scales = tensors.read(f"{name}.weight_scale", (rows, storage.groups(columns)), (part.rows, groups)).T
    linear = Int4Linear.pack(name, codes, scales, scales.new_full(scales.shape, 8), group_of, dtype)
    if f"{name}.pre_quant_scale" not in tensors:
        return linear
    smoothing = tensors.read(f"{name}.pre_quant_scale", (columns,), (part.columns,))
    return replace(linear, smoothing=smoothing.to(dtype))
