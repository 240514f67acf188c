"""The attention kernels' settings."""

from typing import NamedTuple

import torch

from llmctl.runtime.kernels.attention_args import AttentionParams, AttentionState
from llmctl.runtime.kernels.common import has_tensor_cores, is_hopper, multiprocessors
from llmctl.runtime.weights.fp8 import FP8

MAX_SPLITS = 32
SHORT_WINDOW = 128
"""Reading so few keys in turn takes less time than launching the kernel that merges splits."""


class DecodeTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    """Looking blocks up takes every other stage, so 5 stages are two buffers."""
    splits: int = 1


class FusedTiles(NamedTuple):
    """For the kernel of `hopper_decode/`."""

    warps: int
    resident: int
    """Programs on each multiprocessor."""
    registers: int
    batch: int
    """The most sequences, a power of two."""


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


class HopperTiles(NamedTuple):
    """For the kernel of `hopper_prefill/`. Its spans have 128 rows, as those of `prefill_tiles` do there."""

    keys: int
    stages: int
    registers: int
    """For each thread that attends. The loading warpgroup gets what is left."""
    pingpong: bool = True
    """Whether the two warpgroups that attend take turns at the tensor cores."""
    split_queries: bool = False
    """Whether FP8 keys stay as they are, and meet each query as the sum of two FP8 vectors."""
    held: int = 0
    """How many of a query's vectors stay in registers."""
    lazy: bool = False
    """Whether sums are rescaled only when a peak has grown much, and threads add up their totals last."""


FUSED_DECODE = FusedTiles(8, 1, 192, 32), FusedTiles(4, 3, 168, 128), FusedTiles(2, 6, 168, 128)
"""The first that has a program for each sequence's KV heads is chosen. One of 8 warps fits beside a GEMM."""
HOPPER_PREFILL = {
    (64, 1): HopperTiles(128, 4, 200),
    (128, 1): HopperTiles(128, 3, 224, split_queries=True, held=2, lazy=True),
    (256, 1): HopperTiles(64, 2, 208, pingpong=False),
    (64, 2): HopperTiles(128, 4, 208),
    (128, 2): HopperTiles(128, 2, 224, held=1),
}
"""By the size of a head and the bytes of a cached value. The rest get the kernel that every GPU has."""


def decode_tiles(cache: torch.Tensor, dtype: torch.dtype, programs: int, window: int) -> DecodeTiles:
    """Contexts are split only as far as it takes to occupy the GPU."""
    device, head_dim = cache.device, cache.shape[4]
    splits = max(1, min(MAX_SPLITS, 2 * multiprocessors(device) // programs))
    if not is_hopper(device) or dtype == torch.float32:
        if not has_tensor_cores(device, dtype) and head_dim > 128:
            return DecodeTiles(16, 4, 1, splits)
        return DecodeTiles(32 if head_dim <= 256 else 16, 4, 3, splits)
    if 0 < window <= SHORT_WINDOW:
        splits = 1
    elif splits == 1 and head_dim == 64 and cache.dtype == FP8:
        return DecodeTiles(64, 2, 5)
    return DecodeTiles(64, 4, 5, splits) if head_dim <= 256 else DecodeTiles(32, 8, 5, splits)


def fused_tiles(op: AttentionParams, qkv: torch.Tensor, step: AttentionState) -> FusedTiles | None:
    """None leaves the step to the kernels that every GPU has."""
    count, window = len(step.decodes), int(step.window[0])
    if not (is_hopper(qkv.device) and 0 < count == len(qkv) <= FUSED_DECODE[-1].batch):
        return None
    if qkv.dtype == torch.float32 or op.k_as_v or op.v_norm or op.num_heads > 8 * op.num_kv_heads:
        return None
    if op.head_dim not in (64, 128) or step.rope.shape[1] not in (32, 64, 128):
        return None
    for tiles in FUSED_DECODE[:-1]:
        if count <= min(tiles.batch, tiles.resident * multiprocessors(qkv.device) // op.num_kv_heads):
            return tiles
    return None if 0 < window <= SHORT_WINDOW else FUSED_DECODE[-1]


def hopper_tiles(cache: torch.Tensor, rotated: int, window: int) -> HopperTiles | None:
    tiles = HOPPER_PREFILL.get((cache.shape[4], cache.itemsize))
    if not (tiles and is_hopper(cache.device) and rotated in (32, 64, 128, 256)):
        return None
    return tiles._replace(keys=64) if 0 < window <= SHORT_WINDOW else tiles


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
