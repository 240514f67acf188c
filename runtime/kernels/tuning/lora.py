"""The settings of GEMMs with adapters."""

from typing import NamedTuple

import torch

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.tuning.linear import LARGE, LinearTiles, is_regular

FEW_ROWS = 256
"""Up to so many rows, LoRA spreads a row's work over many programs, so that enough of them read the pool."""


class ShrinkTiles(NamedTuple):
    rows: int
    columns: int
    step: int
    splits: int
    warps: int
    stages: int


class AdaptedTiles(NamedTuple):
    """For two kernels that run at once, and so share each multiprocessor's memory."""

    shrink: ShrinkTiles
    gemm: LinearTiles


# Up to so many rows: the two kernels' tiles for a narrow, a deep, a wide and a gated GEMM with adapters.
_SLIM, _SPLIT = ShrinkTiles(16, 16, 256, 2, 2, 4), ShrinkTiles(32, 16, 256, 4, 4, 3)
_LOW, _BROAD = ShrinkTiles(32, 64, 128, 4, 4, 3), ShrinkTiles(64, 64, 128, 1, 4, 3)
_SQUARE = LinearTiles(128, 128, 128, 8, 5, 16)
ADAPTED_TIERS = {
    64: ((_SLIM, LinearTiles(64, 32, 256, 4, 6, 8)), (_SPLIT, LinearTiles(64, 32, 256, 4, 6, 8)),
         (_SLIM, LinearTiles(64, 64, 256, 4, 5, 8)),
         (ShrinkTiles(64, 16, 256, 2, 4, 3), LinearTiles(64, 128, 128, 4, 4, 8))),
    128: ((_LOW, LinearTiles(64, 64, 256, 4, 5, 8)), (_LOW, LinearTiles(64, 64, 256, 4, 5, 8)),
          (_SLIM, LinearTiles(64, 128, 128, 4, 4, 8)), (_BROAD._replace(splits=2), LARGE)),
    256: ((_SPLIT, LinearTiles(64, 128, 256, 4, 4, 8)),
          (_BROAD._replace(splits=8), LinearTiles(64, 128, 256, 4, 4, 8)),
          (_BROAD._replace(splits=2), _SQUARE), (_BROAD._replace(splits=2), LARGE)),
    1024: ((_SLIM, _SQUARE), (_SLIM, _SQUARE), (_BROAD, LARGE), (_BROAD, LARGE)),
    2**31: ((_BROAD, LARGE),) * 4,
}  # fmt: skip


def adapted_tiles(count: int, weight: torch.Tensor, widths: list[int], gated: bool) -> AdaptedTiles | None:
    """No tile may cross from one of the GEMM's parts into the next."""
    width, depth = weight.shape
    kind = 3 if gated else 1 if depth > 2 * width else 0 if width <= 4096 else 2
    tiles = AdaptedTiles(*next(tiles[kind] for rows, tiles in ADAPTED_TIERS.items() if count <= rows))
    outputs = tiles.gemm.columns // (2 if gated else 1)
    return tiles if is_regular(weight) and not any(part % outputs for part in widths) else None


def shrink_tiles(count: int, depth: int, dtype: torch.dtype) -> ShrinkTiles:
    """For the kernel when it runs alone."""
    tiles = ShrinkTiles(32, 16, 256, min(16, cdiv(depth, 1024)), 4, 3) if count <= FEW_ROWS else _BROAD
    return tiles._replace(step=32) if dtype == torch.float32 else tiles
