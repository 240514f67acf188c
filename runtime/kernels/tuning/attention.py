"""The attention kernels' settings."""

from typing import NamedTuple

import torch

from llmctl.runtime.kernels.common import has_tensor_cores, is_hopper, multiprocessors

MAX_SPLITS = 32
SHORT_WINDOW = 128
"""Reading so few keys in turn takes less time than launching the kernel that merges splits."""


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
