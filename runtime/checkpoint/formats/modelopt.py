"""ModelOpt's exports, which are what `quantize` writes: FP8, and INT4 by AWQ."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

if TYPE_CHECKING:
    import torch

    from llmctl.runtime.checkpoint.folder import Part
    from llmctl.runtime.weights.linear import Linear
    from llmctl.runtime.weights.tensors import Tensors

ALGO_NAMES = {"fp8": "FP8", "int4_awq": "W4A16_AWQ"}


def declare(config: dict[str, Any]) -> Storage | None:
    name = str(config.get("quant_algo") or "none").upper()
    if name == "NONE":
        return None
    if name == "FP8":
        return Storage("modelopt", "fp8")
    if name != "W4A16_AWQ":
        raise InputError(f"the weights format {name} is not supported, only ModelOpt's FP8 and W4A16_AWQ")
    if config.get("has_zero_point"):
        raise InputError("ModelOpt's W4A16_AWQ with zero points is not supported, only without")
    try:  # config.json says it in another way than hf_quant_config.json.
        size = config["config_groups"]["group_0"]["weights"]["group_size"]
    except (KeyError, TypeError):
        size = config.get("group_size", 128)
    return Storage("modelopt", "int4_awq", declared_group_size(size))


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    """INT4 codes are signed, and a byte holds two rows, the first in its low half."""
    from llmctl.runtime.weights.formats import codes as blocks
    from llmctl.runtime.weights.int4 import Int4Linear

    name, (rows, columns) = part.name, part.shape
    if f"{name}.weight_scale" not in tensors:
        return None
    if storage.algo == "fp8":
        return blocks.read_static_fp8(tensors, part)
    codes = blocks.read_codes(tensors, f"{name}.weight", part.shape, (part.rows, part.columns), 0, (0, 1)) ^ 8
    groups, group_of = blocks.regular_groups(storage, part, codes.device)
    scales = tensors.read(f"{name}.weight_scale", (rows, storage.groups(columns)), (part.rows, groups)).T
    linear = Int4Linear.pack(name, codes, scales, scales.new_full(scales.shape, 8), group_of, dtype)
    if f"{name}.pre_quant_scale" not in tensors:
        return linear
    smoothing = tensors.read(f"{name}.pre_quant_scale", (columns,), (part.columns,))
    return replace(linear, smoothing=smoothing.to(dtype))
