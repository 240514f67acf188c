"""Kernel settings: measured on Hopper with tools/tune_*.py, and modest ones for other GPUs."""

import math
from typing import NamedTuple

import torch

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.common import has_tensor_cores, is_hopper, multiprocessors
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.spans import RUN

MAX_SPLITS = 32
SHORT_WINDOW = 128
"""Reading so few keys in turn takes less time than launching the kernel that merges splits."""
FEW_ROWS = 256
"""Up to so many rows, LoRA spreads a row's work over many programs, so that enough of them read the pool."""


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    """Looking blocks up takes every other stage, so 5 stages are two buffers."""
    splits: int = 1


class PrefillTiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    pieces: int = 1
    """Programs that share a span. All layers get the same spans, so small tiles must not shorten them."""

    def span(self, group: int) -> int:
        """The most tokens in a span, if so many query heads share a KV head."""
        return self.rows // group * self.pieces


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


class Int4Tiles(NamedTuple):
    rows: int
    columns: int
    slices: int
    """Into how many shares the depth is cut, one for each warp. With 1, the warps share out the tile."""
    warps: int
    stages: int
    ahead: int = 0
    """The weights of so many inputs are fetched into the L2 cache before the input is ready."""


# Up to so many rows: the tiles for a narrow, a wide and a gated GEMM. None leaves it to cuBLASLt.
_THIN = LinearTiles(16, 64, 512, 4, 4)
_LARGE = LinearTiles(128, 256, 128, 8, 4, band=16)
LINEAR_TIERS = {
    16: (_THIN, _THIN, LinearTiles(16, 64, 256, 4, 4)),
    64: (LinearTiles(64, 32, 256, 4, 6, 8), LinearTiles(64, 64, 256, 4, 5, 8),
         LinearTiles(64, 128, 128, 4, 4, 8, 2)),
    128: (LinearTiles(64, 64, 256, 4, 5, 8), None, LinearTiles(128, 128, 128, 4, 3, 8, 2)),
    256: (LinearTiles(64, 128, 256, 4, 4, 8), None, _LARGE),
    2**31: (None, None, _LARGE),
}  # fmt: skip

# Up to so many rows: the two kernels' tiles for a narrow, a deep, a wide and a gated GEMM with adapters.
_SLIM, _SPLIT = ShrinkTiles(16, 16, 256, 2, 2, 4), ShrinkTiles(32, 16, 256, 4, 4, 3)
_LOW, _BROAD = ShrinkTiles(32, 64, 128, 4, 4, 3), ShrinkTiles(64, 64, 128, 1, 4, 3)
_SQUARE = LinearTiles(128, 128, 128, 8, 5, 16)
ADAPTED_TIERS = {
    64: ((_SLIM, LinearTiles(64, 32, 256, 4, 6, 8)), (_SPLIT, LinearTiles(64, 32, 256, 4, 6, 8)),
         (_SLIM, LinearTiles(64, 64, 256, 4, 5, 8)),
         (ShrinkTiles(64, 16, 256, 2, 4, 3), LinearTiles(64, 128, 128, 4, 4, 8))),
    128: ((_LOW, LinearTiles(64, 64, 256, 4, 5, 8)), (_LOW, LinearTiles(64, 64, 256, 4, 5, 8)),
          (_SLIM, LinearTiles(64, 128, 128, 4, 4, 8)), (_BROAD._replace(splits=2), _LARGE)),
    256: ((_SPLIT, LinearTiles(64, 128, 256, 4, 4, 8)),
          (_BROAD._replace(splits=8), LinearTiles(64, 128, 256, 4, 4, 8)),
          (_BROAD._replace(splits=2), _SQUARE), (_BROAD._replace(splits=2), _LARGE)),
    1024: ((_SLIM, _SQUARE), (_SLIM, _SQUARE), (_BROAD, _LARGE), (_BROAD, _LARGE)),
    2**31: ((_BROAD, _LARGE),) * 4,
}  # fmt: skip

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


def decode_tiles(
    device: torch.device, dtype: torch.dtype, programs: int, head_dim: int = 128, window: int = 0
) -> DecodeTiles:
    """Contexts are split only as far as it takes to occupy the GPU."""
    splits = max(1, min(MAX_SPLITS, 2 * multiprocessors(device) // programs))
    if not is_hopper(device) or dtype == torch.float32:
        if not has_tensor_cores(device, dtype) and head_dim > 128:
            return DecodeTiles(16, 4, 1, splits)
        return DecodeTiles(32 if head_dim <= 256 else 16, 4, 3, splits)
    if 0 < window <= SHORT_WINDOW:
        splits = 1
    return DecodeTiles(64, 4, 5, splits) if head_dim <= 256 else DecodeTiles(32, 8, 5, splits)


def prefill_tiles(device: torch.device, dtype: torch.dtype, head_dim: int) -> PrefillTiles:
    if is_hopper(device) and dtype != torch.float32 and head_dim <= 128:
        return PrefillTiles(128, 64, 8, 2, registers=128)  # Two programs fit a multiprocessor.
    if is_hopper(device) and dtype != torch.float32 and head_dim <= 256:
        return PrefillTiles(128, 64, 8, 2)
    if is_hopper(device) and dtype != torch.float32:
        return PrefillTiles(32, 32, 8, 2, pieces=16)
    if head_dim > 256:
        return PrefillTiles(16, 16, 4, 1, pieces=16)
    if has_tensor_cores(device, dtype):
        return PrefillTiles(64, 32, 4, 2)
    return PrefillTiles(64, 32, 4, 1) if head_dim <= 128 else PrefillTiles(16, 16, 4, 1, pieces=16)


def linear_tiles(count: int, weight: torch.Tensor, gated: bool) -> LinearTiles | None:
    if not _is_regular(weight):
        return None
    narrow, wide, fused = next(tiles for rows, tiles in LINEAR_TIERS.items() if count <= rows)
    tiles = fused if gated else narrow if len(weight) <= 4096 else wide
    return tiles and tiles._replace(step=math.gcd(tiles.step, weight.shape[1]))


def adapted_tiles(count: int, weight: torch.Tensor, widths: list[int], gated: bool) -> AdaptedTiles | None:
    """No tile may cross from one of the GEMM's parts into the next."""
    width, depth = weight.shape
    kind = 3 if gated else 1 if depth > 2 * width else 0 if width <= 4096 else 2
    tiles = AdaptedTiles(*next(tiles[kind] for rows, tiles in ADAPTED_TIERS.items() if count <= rows))
    outputs = tiles.gemm.columns // (2 if gated else 1)
    return tiles if _is_regular(weight) and not any(part % outputs for part in widths) else None


def _is_regular(weight: torch.Tensor) -> bool:
    """Our kernels take large, regular FP8 matrices on Hopper."""
    width, depth = weight.shape
    regular = width % 256 == 0 and depth % 256 == 0 and depth >= 2048
    return regular and weight.dtype == FP8 and is_hopper(weight.device)


def shrink_tiles(count: int, depth: int, dtype: torch.dtype) -> ShrinkTiles:
    """For the kernel when it runs alone."""
    tiles = ShrinkTiles(32, 16, 256, min(16, cdiv(depth, 1024)), 4, 3) if count <= FEW_ROWS else _BROAD
    return tiles._replace(step=32) if dtype == torch.float32 else tiles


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
