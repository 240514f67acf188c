"""The settings of the tiled GEMM, which takes over where the streaming one ends."""

import math
from typing import NamedTuple

import torch

from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.weights.fp8 import FP8


class LinearTiles(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    band: int
    """How many tiles of rows are walked together."""
    resident: int = 1
    """Programs on each multiprocessor."""


# Up to so many rows: the tiles for a narrow, a wide and a gated GEMM. None leaves it to cuBLASLt.
LARGE = LinearTiles(128, 256, 128, 8, 4, band=16)
LINEAR_TIERS = {
    128: (LinearTiles(64, 64, 256, 4, 5, 8), None, LinearTiles(128, 128, 128, 4, 3, 8, 2)),
    256: (LinearTiles(64, 128, 256, 4, 4, 8), None, LARGE),
    2**31: (None, None, LARGE),
}
MANY_ROWS = 2048


def linear_tiles(count: int, weight: torch.Tensor, gated: bool, is_bare: bool) -> LinearTiles | None:
    """A bare GEMM has no bias, one scale, and a result of its weights' type.

    Others give up a stage for their epilogue's shared memory, which pays only with many rows.
    """
    is_fp8 = weight.dtype == FP8
    if not is_regular(weight) or not (is_fp8 or gated):
        return None
    narrow, wide, fused = next(tiles for rows, tiles in LINEAR_TIERS.items() if count <= rows)
    tiles = fused if gated else narrow if len(weight) <= 4096 else wide
    if gated and not is_bare:
        tiles = LARGE._replace(stages=3) if count >= MANY_ROWS else None
    elif not is_fp8 and 256 < count < MANY_ROWS:
        tiles = None
    return tiles and tiles._replace(step=math.gcd(tiles.step // weight.itemsize, weight.shape[1]))


def is_regular(weight: torch.Tensor) -> bool:
    """The tiled kernels take large, regular matrices on Hopper."""
    width, depth = weight.shape
    regular = width % 256 == 0 and depth % 256 == 0 and depth >= 2048
    return regular and is_hopper(weight.device)
