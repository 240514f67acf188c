"""AutoAWQ's GEMM packing: `[in, out]` codes, with eight outputs in an int32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.formats.base import Storage, declared_group_size

if TYPE_CHECKING:
    import torch

    from llmctl.runtime.checkpoint.folder import Part
    from llmctl.runtime.weights.linear import Linear
    from llmctl.runtime.weights.tensors import Tensors

PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The even outputs fill a word's low half, and the odd ones its high half."""


def declare(config: dict[str, Any]) -> Storage:
    bits = config.get("bits", config.get("w_bit", 4))
    packing = str(config.get("version") or config.get("format") or "gemm").lower()
    packing = "llm-awq" if config.get("backend") == "llm-awq" else packing
    for refused, variant in (
        (bits != 4, f"with {bits} bits"),
        (packing != "gemm", f"in the {packing} packing"),
        (not config.get("zero_point", True), "without zero points"),
    ):
        if refused:
            raise InputError(
                f"AWQ {variant} is not supported, only 4 bits with zero points in the gemm packing"
            )
    size = config.get("group_size", config.get("q_group_size", 128))
    return Storage("awq", "int4_awq", declared_group_size(size))


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    from llmctl.runtime.weights.formats.codes import read_codes, regular_groups
    from llmctl.runtime.weights.int4 import Int4Linear

    name, (rows, columns) = part.name, part.shape
    if f"{name}.qweight" not in tensors:
        return None
    codes = read_codes(tensors, f"{name}.qweight", (columns, rows), (part.columns, part.rows), 1, PLACES)
    groups, group_of = regular_groups(storage, part, codes.device)
    shape, block = (storage.groups(columns), rows), (groups, part.rows)
    zeros = read_codes(tensors, f"{name}.qzeros", shape, block, 1, PLACES)
    return Int4Linear.pack(
        name, codes.T, tensors.read(f"{name}.scales", shape, block), zeros, group_of, dtype
    )
