"""Kernel settings: measured on an H100 with benchmarks/tune_kernels.py, and modest ones for other GPUs."""

from typing import NamedTuple

import torch

from llmctl.runtime.fp8 import FP8
from llmctl.runtime.kernels.common import is_hopper, multiprocessors

MAX_SPLITS = 32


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


# Up to so many rows: the tiles for a narrow, a wide and a gated product. None leaves it to cuBLASLt.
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


def decode_tiles(device: torch.device, dtype: torch.dtype, programs: int) -> DecodeTiles:
    """Contexts are split only as far as it takes to occupy the GPU."""
    splits = max(1, min(MAX_SPLITS, 2 * multiprocessors(device) // programs))
    if is_hopper(device) and dtype != torch.float32:
        return DecodeTiles(64, 4, 5, splits)
    return DecodeTiles(32, 4, 3, splits)


def prefill_tiles(device: torch.device, dtype: torch.dtype, head_dim: int) -> PrefillTiles:
    if is_hopper(device) and dtype != torch.float32 and head_dim <= 128:
        return PrefillTiles(128, 64, 8, 2, registers=128)  # Two programs fit a multiprocessor.
    return PrefillTiles(64, 32, 4, 1 if dtype == torch.float32 else 2)


def linear_tiles(count: int, weight: torch.Tensor, gated: bool) -> LinearTiles | None:
    """Our kernels take large, regular FP8 matrices on Hopper."""
    width, depth = weight.shape
    if weight.dtype != FP8 or not is_hopper(weight.device) or width % 256 or depth % 512 or depth < 2048:
        return None
    narrow, wide, fused = next(tiles for rows, tiles in LINEAR_TIERS.items() if count <= rows)
    return fused if gated else narrow if width <= 4096 else wide
