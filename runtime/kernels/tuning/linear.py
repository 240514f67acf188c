"""The dense GEMMs' settings."""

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
    band: int = 0
    """How many tiles of rows are walked together. 0 picks the kernel for a single tile of rows."""
    resident: int = 1
    """Programs on each multiprocessor."""


# Up to so many rows: the tiles for a narrow, a wide and a gated GEMM. None leaves it to cuBLASLt.
_THIN = LinearTiles(16, 64, 512, 4, 4)
LARGE = LinearTiles(128, 256, 128, 8, 4, band=16)
LINEAR_TIERS = {
    16: (_THIN, _THIN, LinearTiles(16, 64, 256, 4, 4)),
    64: (LinearTiles(64, 32, 256, 4, 6, 8), LinearTiles(64, 64, 256, 4, 5, 8),
         LinearTiles(64, 128, 128, 4, 4, 8, 2)),
    128: (LinearTiles(64, 64, 256, 4, 5, 8), None, LinearTiles(128, 128, 128, 4, 3, 8, 2)),
    256: (LinearTiles(64, 128, 256, 4, 4, 8), None, LARGE),
    2**31: (None, None, LARGE),
}  # fmt: skip


def linear_tiles(count: int, weight: torch.Tensor, gated: bool) -> LinearTiles | None:
    if not is_regular(weight):
        return None
    narrow, wide, fused = next(tiles for rows, tiles in LINEAR_TIERS.items() if count <= rows)
    tiles = fused if gated else narrow if len(weight) <= 4096 else wide
    return tiles and tiles._replace(step=math.gcd(tiles.step, weight.shape[1]))


def is_regular(weight: torch.Tensor) -> bool:
    """Our kernels take large, regular FP8 matrices on Hopper."""
    width, depth = weight.shape
    regular = width % 256 == 0 and depth % 256 == 0 and depth >= 2048
    return regular and weight.dtype == FP8 and is_hopper(weight.device)
