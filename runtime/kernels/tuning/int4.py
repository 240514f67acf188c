"""The 4-bit GEMMs' settings."""

import math
from typing import NamedTuple

from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.spans import RUN


class Int4Tiles(NamedTuple):
    rows: int
    columns: int
    slices: int
    """Into how many shares the depth is cut, one for each warp. With 1, the warps share out the tile."""
    warps: int
    stages: int
    ahead: int = 0
    """The weights of so many inputs are fetched into the L2 cache before the input is ready."""


# Up to so many rows: the tiles for an ordinary, a deep and a wide INT4 GEMM. Start-up's steps reach each
# tier. Beyond the last, the weights are unpacked for cuBLAS.
INT4_TIERS = {
    2: (Int4Tiles(2, 16, 4, 4, 4, 1024), Int4Tiles(2, 32, 16, 16, 3, 2048), Int4Tiles(2, 32, 4, 4, 3)),
    8: (Int4Tiles(8, 64, 4, 4, 3, 1024), Int4Tiles(8, 32, 16, 16, 3, 2048), Int4Tiles(8, 64, 4, 4, 3)),
    16: (Int4Tiles(16, 32, 4, 4, 4, 1024), Int4Tiles(16, 32, 4, 4, 4, 1024), Int4Tiles(16, 128, 1, 4, 4)),
    64: (Int4Tiles(32, 64, 1, 4, 5), Int4Tiles(32, 64, 1, 4, 5), Int4Tiles(64, 128, 1, 4, 3)),
    128: (Int4Tiles(64, 64, 1, 4, 4), Int4Tiles(64, 64, 1, 4, 4), Int4Tiles(128, 128, 1, 8, 3)),
    512: (Int4Tiles(128, 128, 1, 8, 3), Int4Tiles(64, 128, 1, 8, 4), Int4Tiles(128, 128, 1, 8, 3)),
}
_MODEST_INT4_TIERS = {
    8: Int4Tiles(8, 32, 4, 4, 3),
    16: Int4Tiles(16, 32, 4, 4, 3),
    128: Int4Tiles(64, 64, 1, 4, 3),
}


def int4_tiles(count: int, linear: Int4Linear | Nvfp4Linear, gated: bool) -> Int4Tiles | None:
    if is_hopper(linear.weight.device):
        kind = 2 if gated or linear.width > 16384 else 1 if linear.depth > 2 * linear.width else 0
        tiles = next((tiles[kind] for rows, tiles in INT4_TIERS.items() if count <= rows), None)
    else:
        tiles = next((tiles for rows, tiles in _MODEST_INT4_TIERS.items() if count <= rows), None)
    if tiles is None or tiles.slices == 1:
        return tiles
    slices = math.gcd(tiles.slices, linear.weight.shape[1] // RUN)  # Each takes whole spans.
    return tiles._replace(slices=slices, warps=slices)
