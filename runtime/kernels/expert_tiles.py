"""Settings of the kernels for experts and for FP8 blocks.

Hopper's were measured with tools/tune_experts.py and tools/tune_block_gemm.py. Other GPUs get modest ones.
"""

from typing import NamedTuple

import torch

from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding, ExpertWeights


class RouterTiles(NamedTuple):
    rows: int
    columns: int
    splits: int
    """Into how many shares the depth is cut, at most."""
    stages: int
    choosers: int
    """For how many tokens one program picks the experts."""


class GemmTiles(NamedTuple):
    rows: int
    columns: int
    """Of the output: a gated tile has as many of gate and of up. At most 128 for weights in blocks."""
    step: int
    """A multiple of 128 for weights in blocks. Four-bit weights always take 128."""
    warps: int
    stages: int
    tma: bool = False
    """Whether the weights are loaded through a tensor descriptor."""


class GemvTiles(NamedTuple):
    columns: int
    warps: int


class BlockTiles(NamedTuple):
    rows: int
    warps: int
    stages: int


class ExpertTiles(NamedTuple):
    router: RouterTiles
    gate_up: GemmTiles
    down: GemmTiles
    gemvs: tuple[GemvTiles, GemvTiles] | None = None
    """If there are such, they take the place of the two GEMMs."""
    blocks: tuple[BlockTiles, BlockTiles] | None = None
    """Likewise, for `block_experts`."""


_T = GemmTiles
_SQUARE = _T(128, 128, 128, 8, 3)
_FEW_PACKED = {
    10: (_T(16, 64, 128, 4, 4), _T(16, 64, 128, 4, 6)),
    20: (_T(32, 64, 128, 4, 4), _T(32, 64, 128, 4, 4)),
    52: (_T(64, 64, 128, 4, 3), _T(64, 128, 128, 4, 3)),
}
# Up to so many rows for the average expert: the tiles of gate and up, and of down.
TIERS = {
    Encoding.PLAIN: {
        10: (_T(16, 64, 128, 4, 3), _T(16, 64, 128, 4, 3)),
        52: (_T(64, 64, 64, 4, 3, tma=True), _T(64, 128, 64, 4, 3, tma=True)),
        2**31: (_T(128, 128, 64, 8, 4, tma=True), _T(128, 256, 64, 8, 4)),
    },
    Encoding.FP8: {
        10: (_T(16, 64, 256, 4, 3), _T(16, 64, 128, 4, 4)),
        20: (_T(32, 64, 128, 4, 3), _T(32, 64, 128, 4, 3)),
        52: (_T(64, 64, 128, 4, 3), _T(64, 128, 128, 4, 3)),
        2**31: (_T(128, 128, 128, 8, 4), _T(128, 256, 128, 8, 4)),
    },
    Encoding.FP8_BLOCKS: {
        10: (_T(16, 64, 256, 4, 3), _T(16, 64, 128, 4, 4, tma=True)),
        20: (_T(32, 128, 128, 4, 3, tma=True), _T(32, 128, 128, 4, 3, tma=True)),
        52: (_T(64, 128, 128, 8, 4), _T(64, 128, 128, 4, 3)),
        2**31: (_T(128, 128, 128, 8, 3), _T(64, 128, 128, 4, 3)),
    },
    Encoding.MXFP4: {**_FEW_PACKED, 512: (_SQUARE, _SQUARE), 2**31: (_SQUARE, _T(256, 128, 128, 8, 3))},
}
TIERS[Encoding.FP8_DYNAMIC] = TIERS[Encoding.FP8_BLOCKS]
TIERS[Encoding.NVFP4] = TIERS[Encoding.INT4] = {**_FEW_PACKED, 2**31: (_SQUARE, _SQUARE)}
BLOCK_ROWS, BLOCK_TILES = 52, (BlockTiles(128, 8, 4), BlockTiles(64, 4, 4))
"""Beyond so many rows for the average expert, `block_experts` runs with these tiles."""
# Up to so many rows: the tiles of a narrow and of a wide dense GEMM with weights in blocks.
_THIN, _TALL = _T(16, 64, 512, 4, 4), _T(64, 128, 128, 4, 3, tma=True)
DENSE_TIERS = {
    16: (_THIN, _T(16, 64, 256, 4, 5)),
    64: (_THIN, _T(32, 64, 256, 4, 5)),
    256: (_T(64, 64, 256, 4, 4, tma=True), _TALL),
    2**31: (_TALL, _TALL),
}
CUBLAS_ROWS = 256
"""Beyond so many rows cuBLASLt is faster."""
# Up to so many inputs: the tiles of a plain and of a gated GEMV. Longer ones don't fit the registers.
GEMV_TIERS = {
    2048: (GemvTiles(16, 4), GemvTiles(8, 4)),
    4096: (GemvTiles(8, 8), GemvTiles(4, 8)),
    8192: (GemvTiles(8, 16), None),
}
# Of gate and up, whose columns count together, and of down. MXFP4's widths are multiples of 32.
MXFP4_GEMVS = GemvTiles(32, 4), GemvTiles(16, 16)
ROUTER_TIERS = {512: RouterTiles(16, 32, 16, 3, 4), 2**31: RouterTiles(64, 64, 2, 3, 16)}


def expert_tiles(
    tokens: int, top_k: int, weights: ExpertWeights, down: ExpertWeights, dtype: torch.dtype
) -> ExpertTiles:
    rows = tokens * top_k / len(weights.weight)
    router = next(tiles for most, tiles in ROUTER_TIERS.items() if tokens <= most)
    gemvs = None
    if tokens == 1 and weights.encoding == Encoding.MXFP4:
        gemvs = MXFP4_GEMVS if dtype != torch.float32 and MXFP4_GEMVS[1].warps % top_k == 0 else None
    elif tokens == 1 and weights.bias is None:
        first, second = gemv_tiles(weights), gemv_tiles(down, top_k)
        gemvs = (first, second) if first and second else None
    if is_hopper(weights.weight.device) and dtype != torch.float32:
        tiers = TIERS[weights.encoding].items()
        blocks = BLOCK_TILES if rows > BLOCK_ROWS and _has_whole_blocks(weights, tokens * top_k) else None
        return ExpertTiles(router, *next(pair for most, pair in tiers if rows <= most), gemvs, blocks)
    tiles = _modest(rows, weights)
    return ExpertTiles(router._replace(rows=16, columns=32, stages=2), tiles, tiles, gemvs)


def is_for_cublas(rows: int, linear: BlockLinear) -> bool:
    """It has such GEMMs on Hopper, since CUDA 12.9. It reads a row of the weights' scales in fours."""
    width, depth = linear.weight.shape
    regular = width % 128 == 0 and depth % 512 == 0 and linear.bias is None
    recent = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    return rows > CUBLAS_ROWS and regular and recent and is_hopper(linear.weight.device)


def dense_tiles(rows: int, weights: ExpertWeights) -> GemmTiles:
    if not is_hopper(weights.weight.device):
        return _modest(rows, weights)
    narrow, wide = next(pair for most, pair in DENSE_TIERS.items() if rows <= most)
    return narrow if weights.weight.shape[2] <= 2048 else wide


def gemv_tiles(weights: ExpertWeights, rows: int = 1) -> GemvTiles | None:
    """For one token, whose input has so many rows. None leaves it to the GEMM."""
    parts, width, depth = weights.weight.shape[1:]
    if weights.encoding != Encoding.FP8_BLOCKS or width % 16 or depth % 128:
        return None
    return next((pair[parts - 1] for most, pair in GEMV_TIERS.items() if rows * depth <= most), None)


def _has_whole_blocks(weights: ExpertWeights, assignments: int) -> bool:
    """And nothing else, and activations whose offsets fit 32 bits."""
    sizes = weights.weight.shape[2:]
    plain = weights.encoding == Encoding.FP8_BLOCKS and weights.bias is None
    return plain and not any(size % 128 for size in sizes) and assignments * max(sizes) < 2**31


def _modest(rows: float, weights: ExpertWeights) -> GemmTiles:
    """These fit the shared memory of any GPU, even in float32."""
    return GemmTiles(16 if rows <= 16 else 64, 64, 128 if weights.encoding else 32, 4, 2)
