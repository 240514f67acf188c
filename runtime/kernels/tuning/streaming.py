"""The streaming GEMM's settings."""

from typing import NamedTuple

import torch

from llmctl.runtime.kernels.common import is_hopper, multiprocessors
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.spans import SPAN

BAND = 8
"""So many rows of a gate lie next to those of its partner in a tile."""


class StreamTiles(NamedTuple):
    """Within half of a multiprocessor's shared memory, kernels overlap. Beyond it, programs can't crowd."""

    rows: int
    columns: int
    slices: int
    """Into how many parts a program cuts its depth, to multiply them side by side."""
    step: int
    """In bytes of the input."""
    stages: int
    warps: int = 4
    splits: int = 1
    """The most programs that share a tile's depth."""
    resident: int = 1
    """Programs on each multiprocessor."""
    release: int = 4
    """So many steps before its end, a program lets the next kernel start."""


_T = StreamTiles
Tier = tuple[StreamTiles | None, ...]
# Up to so many rows: the tiles for a narrow, a wide and a gated GEMM. None leaves it to another kernel.
STREAM_TIERS: dict[int, Tier] = {
    8: (_T(8, 32, 2, 256, 5, release=8), _T(8, 64, 1, 256, 6, release=8), _T(8, 64, 1, 256, 6, release=8)),
    16: (_T(16, 32, 2, 256, 4, release=0), _T(16, 64, 1, 256, 5), _T(16, 64, 1, 256, 5, release=0)),
    32: (_T(32, 64, 1, 256, 6, splits=2), _T(32, 64, 1, 256, 4), _T(32, 128, 1, 256, 3, 8)),
    64: (_T(64, 64, 1, 256, 6, splits=2), _T(64, 64, 1, 256, 6), _T(64, 128, 1, 256, 3, 8)),
}
INT4_STREAM_TIERS: dict[int, Tier] = {
    2: (_T(2, 32, 4, 1024, 2, 8), None, None),
    16: (None, None, None),
    64: (_T(64, 128, 1, 512, 3, 8, 4), _T(64, 64, 1, 256, 4, 4, 2, 2), _T(64, 256, 1, 512, 2, 16)),
}


def stream_tiles(x: torch.Tensor, linear: Linear, gated: bool) -> StreamTiles | None:
    """None where another kernel is faster, or TMA can't read the operands."""
    tiers = INT4_STREAM_TIERS if isinstance(linear, Int4Linear) else STREAM_TIERS
    tier = next((tiles for rows, tiles in tiers.items() if 0 < len(x) <= rows), None)
    if tier is None or not (is_hopper(x.device) and is_aligned(x) and is_aligned(linear.weight)):
        return None
    tiles = tier[2 if gated else 0 if linear.width <= 32 * multiprocessors(x.device) else 1]
    if tiles is None or (gated and linear.width % (2 * BAND)):
        return None
    if isinstance(linear, Int4Linear):
        fits = linear.group_size == SPAN and len(linear.groups) % tiles.slices == 0 and linear.width % 4 == 0
        return tiles if fits and is_aligned(linear.groups) else None
    return None if linear.weight.shape[1] % (16 * tiles.slices) else tiles


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
