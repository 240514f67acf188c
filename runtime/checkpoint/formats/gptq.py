"""GPTQ as AutoGPTQ and GPTQModel write it: `[in, out]` codes, with eight inputs in an int32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

if TYPE_CHECKING:
    import torch

    from llmctl.runtime.checkpoint.folder import Part
    from llmctl.runtime.weights.linear import Linear
    from llmctl.runtime.weights.tensors import Tensors

PLACES = range(8)
ZERO_OFFSETS = {"gptq": 0x11111111, "gptq_v2": 0}
"""The first format stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows
from its neighbour, and only adding to whole words undoes that."""


@dataclass(frozen=True, kw_only=True)
class GptqStorage(Storage):
    packing: str
    desc_act: bool


def declare(config: dict[str, Any]) -> Storage:
    """`sym` needs no handling: a symmetric checkpoint stores its zeros too."""
    packing = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    packing = "marlin" if config.get("is_marlin_format") else packing
    words = str(config.get("pack_dtype") or "int32").removeprefix("torch.")
    changed = {key for rule in (config.get("dynamic") or {}).values() for key in rule or ()}
    for refused, variant in (
        (config.get("bits") != 4, f"with {config.get('bits')} bits"),
        (packing not in ZERO_OFFSETS, f"in the {packing} format"),
        (words != "int32", f"packed into {words}"),
        (changed & {"bits", "group_size"}, "with `dynamic` bits or group sizes for some modules"),
        (config.get("adapter"), "with a built-in adapter (EoRA)"),
        (config.get("rotation"), "with a rotation"),
    ):
        if refused:
            raise InputError(f"GPTQ {variant} is not supported, only plain 4-bit gptq and gptq_v2")
    size, desc_act = declared_group_size(config.get("group_size", 128)), bool(config.get("desc_act"))
    return GptqStorage("gptq", "int4_gptq", size, packing=packing, desc_act=desc_act)


def read(storage: GptqStorage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    from llmctl.runtime.weights.formats.codes import read_codes, regular_groups, touched
    from llmctl.runtime.weights.int4 import Int4Linear

    name, (rows, columns) = part.name, part.shape
    if f"{name}.qweight" not in tensors:
        return None
    codes = read_codes(tensors, f"{name}.qweight", (columns, rows), (part.columns, part.rows), 0, PLACES)
    shape = (storage.groups(columns), rows)
    if storage.desc_act or f"{name}.g_idx" in tensors:
        groups, group_of = touched(tensors.read(f"{name}.g_idx", (columns,), (part.columns,)))
        if groups.start < 0 or groups.stop > shape[0]:
            raise InputError(f"{name}.g_idx names groups that the checkpoint lacks; it is damaged")
    else:
        groups, group_of = regular_groups(storage, part, codes.device)
    block = (groups, part.rows)
    zeros = read_codes(tensors, f"{name}.qzeros", shape, block, 1, PLACES, ZERO_OFFSETS[storage.packing])
    return Int4Linear.pack(
        name, codes.T, tensors.read(f"{name}.scales", shape, block), zeros, group_of, dtype
    )
