"""Settings of the experts' kernels: measured on Hopper with tools/tune_experts.py, and modest elsewhere."""

from typing import NamedTuple

import torch

from llmctl.runtime.kernels.common import is_hopper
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
    """A multiple of 128 for weights in blocks. MXFP4 always takes 128."""
    warps: int
    stages: int
    tma: bool = False
    """Whether the weights are loaded through a tensor descriptor."""


class ExpertTiles(NamedTuple):
    router: RouterTiles
    gate_up: GemmTiles
    down: GemmTiles


_T = GemmTiles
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
    Encoding.MXFP4: {
        10: (_T(16, 64, 128, 4, 4), _T(16, 64, 128, 4, 6)),
        20: (_T(32, 64, 128, 4, 4), _T(32, 64, 128, 4, 4)),
        52: (_T(64, 64, 128, 4, 3), _T(64, 128, 128, 4, 3)),
        2**31: (_T(128, 128, 128, 8, 3), _T(128, 128, 128, 8, 3)),
    },
}
ROUTER_TIERS = {512: RouterTiles(16, 32, 16, 3, 4), 2**31: RouterTiles(64, 64, 2, 3, 16)}


def expert_tiles(tokens: int, top_k: int, weights: ExpertWeights, dtype: torch.dtype) -> ExpertTiles:
    rows = tokens * top_k / len(weights.weight)
    router = next(tiles for most, tiles in ROUTER_TIERS.items() if tokens <= most)
    if is_hopper(weights.weight.device) and dtype != torch.float32:
        tiers = TIERS[weights.encoding].items()
        return ExpertTiles(router, *next(pair for most, pair in tiers if rows <= most))
    tiles = _modest(rows, weights)
    return ExpertTiles(router._replace(rows=16, columns=32, stages=2), tiles, tiles)


def _modest(rows: float, weights: ExpertWeights) -> GemmTiles:
    """These fit the shared memory of any GPU, even in float32."""
    return GemmTiles(16 if rows <= 16 else 64, 64, 128 if weights.encoding else 32, 4, 2)
