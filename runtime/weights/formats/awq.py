"""Reading AutoAWQ's `gemm` packing: `[in, out]` codes, with eight outputs in an int32."""

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.weights.formats.codes import read_codes, regular_groups
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors

PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The even outputs fill a word's low half, and the odd ones its high half."""


def read(storage: Storage, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear | None:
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
