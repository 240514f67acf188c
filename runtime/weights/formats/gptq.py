"""Reading GPTQ: `[in, out]` codes, with eight inputs in an int32."""

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.gptq import ZERO_OFFSETS, GptqStorage
from llmctl.runtime.weights.formats.codes import listed_groups, read_codes, regular_groups
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors

PLACES = range(8)


def read(storage: GptqStorage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
    name, (rows, columns) = part.name, part.shape
    if f"{name}.qweight" not in tensors:
        return None
    codes = read_codes(tensors, f"{name}.qweight", (columns, rows), (part.columns, part.rows), 0, PLACES)
    shape = (storage.groups(columns), rows)
    if storage.desc_act or f"{name}.g_idx" in tensors:
        groups, group_of = listed_groups(storage, tensors, f"{name}.g_idx", part)
    else:
        groups, group_of = regular_groups(storage, part, codes.device)
    block = (groups, part.rows)
    zeros = read_codes(tensors, f"{name}.qzeros", shape, block, 1, PLACES, ZERO_OFFSETS[storage.packing])
    return Int4Linear.pack(
        name, codes.T, tensors.read(f"{name}.scales", shape, block), zeros, group_of, dtype
    )
