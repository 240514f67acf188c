"""Reading a block of a quantized matrix: what the formats share."""

from collections.abc import Sequence

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_groups import GROUP
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from llmctl.runtime.weights.nvfp4 import GROUP as NVFP4_GROUP
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.tensors import Tensors


def read_as(
    tensors: Tensors, name: str, shape: tuple[int, ...], block: tuple[slice, ...], *types: torch.dtype
) -> torch.Tensor:
    tensor = tensors.read(name, shape, block)
    if tensor.dtype not in types:
        raise InputError(
            f"{name} is stored as {tensor.dtype}, but the quantization config implies {types[0]}"
        )
    return tensor


def read_codes(
    tensors: Tensors,
    name: str,
    shape: tuple[int, int],
    block: tuple[slice, slice],
    axis: int,
    places: Sequence[int],
    plus: int = 0,
) -> torch.Tensor:
    """A block of a matrix of 4-bit codes, as uint8. `shape` and `block` count codes.

    Neighbours along `axis` share a byte or an int32, and the `i`th of them is its nibble `places[i]`.
    `plus` is added to each of those words first.
    """
    each, wanted = len(places), block[axis]
    sizes, words = list(shape), list(block)
    sizes[axis], words[axis] = cdiv(shape[axis], each), slice(wanted.start // each, cdiv(wanted.stop, each))
    types = (torch.int32,) if each == 8 else (torch.uint8, torch.int8)
    stored = read_as(tensors, name, tuple(sizes), tuple(words), *types)
    stored = stored + plus if plus else stored
    octets = stored.flatten().view(torch.uint8).view(*stored.shape, each // 2)
    nibbles = [
        octets[..., place // 2] >> 4 if place % 2 else octets[..., place // 2] & 15 for place in places
    ]
    codes = torch.stack(nibbles, dim=axis + 1).flatten(axis, axis + 1)
    return codes.narrow(axis, wanted.start % each, wanted.stop - wanted.start)


def regular_groups(storage: Storage, part: Part, device: torch.device) -> tuple[slice, torch.Tensor]:
    """The groups that the part's columns touch, and each column's place among those."""
    columns = torch.arange(part.columns.start, part.columns.stop, device=device)
    return _touched(columns // (storage.group_size or part.shape[1]))


def listed_groups(storage: Storage, tensors: Tensors, name: str, part: Part) -> tuple[slice, torch.Tensor]:
    """The same, where the tensor `name` gives each column's group."""
    groups, group_of = _touched(tensors.read(name, part.shape[1:], (part.columns,)))
    if groups.start < 0 or groups.stop > storage.groups(part.shape[1]):
        raise InputError(f"{name} names groups that the checkpoint lacks; it is damaged")
    return groups, group_of


def _touched(group_of: torch.Tensor) -> tuple[slice, torch.Tensor]:
    first, last = map(int, group_of.aminmax())
    return slice(first, last + 1), group_of - first


def read_fp8(tensors: Tensors, part: Part) -> torch.Tensor:
    return read_as(tensors, f"{part.name}.weight", part.shape, (part.rows, part.columns), FP8)


def read_nvfp4(tensors: Tensors, part: Part, name: str, scale: float) -> Nvfp4Linear:
    """`name` holds the codes, two inputs in a byte, the first in its low half."""
    (rows, depth), columns = part.shape, part.columns
    if columns.start % NVFP4_GROUP or columns.stop % NVFP4_GROUP:
        raise InputError(
            f"{part.name} is NVFP4 in groups of {NVFP4_GROUP}, which don't divide a rank's "
            f"{columns.stop - columns.start} inputs; lower build.tensor_parallel_size"
        )
    block = part.rows, slice(columns.start // 2, columns.stop // 2)
    pairs = read_as(tensors, name, (rows, depth // 2), block, torch.uint8).clone()  # Aligned to 8 bytes.
    block = part.rows, slice(columns.start // NVFP4_GROUP, columns.stop // NVFP4_GROUP)
    scales = read_as(tensors, f"{part.name}.weight_scale", (rows, depth // NVFP4_GROUP), block, FP8)
    return Nvfp4Linear.pack(part.name, pairs, scales, scale)


def blocks_of(part: Part) -> tuple[slice, ...]:
    """Which of a matrix's 128x128 blocks make up the part."""
    for share in (part.rows, part.columns):
        if share.start % GROUP:
            raise InputError(
                f"{part.name} is FP8 in blocks of {GROUP}, which a rank's share of "
                f"{share.stop - share.start} would cut in two; lower build.tensor_parallel_size"
            )
    return tuple(slice(share.start // GROUP, cdiv(share.stop, GROUP)) for share in (part.rows, part.columns))


def read_static_fp8(tensors: Tensors, part: Part) -> Fp8Linear:
    """FP8 with one scale for the weights and one for the input."""
    input_scale, weight_scale = (tensors.scale(f"{part.name}.{kind}_scale") for kind in ("input", "weight"))
    return Fp8Linear(part.name, read_fp8(tensors, part), None, input_scale, weight_scale)
