"""Check and time dense GEMMs with FP8 weights in blocks, for runtime/kernels/expert_tiles.py.

    python -m tools.tune_block_gemm

The shapes are those of Qwen3-30B-A3B's attention. Each time is in microseconds, and includes a norm and
quantizing the input.
"""

import multiprocessing
from contextlib import suppress
from functools import cache, partial
from itertools import product

import torch

from llmctl.runtime.kernels.block_gemv import gemv
from llmctl.runtime.kernels.expert_tiles import GemmTiles, GemvTiles
from llmctl.runtime.kernels.group_scales import quantize_groups
from llmctl.runtime.kernels.grouped_gemm import Rows, grouped_gemm
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.weights.experts import Encoding, ExpertWeights
from tests.expert_cases import random_weights
from tests.kernel_cases import relative_error
from tools.tune_int4 import microseconds

DEVICE, BF16 = "cuda", torch.bfloat16
SHAPES = {"qkv": (5120, 2048), "out": (2048, 4096)}
_T = GemmTiles
SETTINGS: dict[int, list] = {
    1: [*(GemvTiles(*pair) for pair in product((4, 8, 16), (4, 8))), _T(16, 64, 512, 4, 4)],
    16: [_T(16, 64, 512, 4, 4), _T(16, 64, 256, 4, 5)],
    32: [_T(16, 64, 512, 4, 4), _T(32, 64, 256, 4, 5), _T(32, 64, 512, 4, 4)],
    256: [
        _T(64, 64, 256, 4, 4, tma=True),
        _T(64, 128, 128, 4, 3, tma=True),
        _T(64, 128, 256, 4, 4, tma=True),
    ],
    8192: [_T(64, 128, 128, 4, 3, tma=True), _T(128, 128, 128, 8, 3, tma=True)],
}


@cache
def weights(name: str, copy: int = 0) -> ExpertWeights:
    return random_weights(Encoding.FP8_BLOCKS, (1, 1, *SHAPES[name]), BF16, DEVICE)


@cache
def inputs(rows: int, depth: int) -> torch.Tensor:
    return torch.randn(rows, depth, dtype=BF16, device=DEVICE)


def multiply(name: str, rows: int, tiles: GemmTiles | GemvTiles, copies: int = 1) -> torch.Tensor:
    width, depth = SHAPES[name]
    for copy in range(copies):
        x, _ = add_norm(None, inputs(rows, depth), inputs(1, depth)[0], 1e-6, None)
        out = x.new_empty((rows, width))
        if isinstance(tiles, GemvTiles):
            gemv(out, x, weights(name, copy), None, tiles)
        else:
            grouped_gemm(Rows(out), Rows(*quantize_groups(x)), weights(name, copy), None, tiles)
    return out


def compile_one(name: str, rows: int, tiles: GemmTiles | GemvTiles) -> None:
    with suppress(Exception):  # It fails again when it is measured, and is reported there.
        multiply(name, rows, tiles)


def rank(name: str, rows: int) -> list:
    """Print one line, and return the correct settings, fastest first."""
    depth, copies = SHAPES[name][1], 12 if rows < 1024 else 2  # Together they exceed the L2 cache.
    x, _ = add_norm(None, inputs(rows, depth), inputs(1, depth)[0], 1e-6, None)
    expected, times, failures = weights(name, copies - 1).apply(x, 0, BF16), {}, []
    for tiles in SETTINGS[rows]:
        try:
            if (error := relative_error(multiply(name, rows, tiles, copies), expected)) < 5e-3:
                times[tiles] = microseconds(partial(multiply, name, rows, tiles, copies)) / copies
            else:
                failures.append(f"{tuple(tiles)} WRONG by {error:.3f}")
        except Exception as problem:
            failures.append(f"{tuple(tiles)} {type(problem).__name__}")
    ranked = sorted(times, key=times.__getitem__)
    print(f"{name} {rows}:", " | ".join([f"{tuple(each)} {times[each]:.1f}" for each in ranked] + failures))
    return ranked


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(min(16, multiprocessing.cpu_count())) as pool:
        pool.starmap(
            compile_one, [(*case, each) for case in product(SHAPES, SETTINGS) for each in SETTINGS[case[1]]]
        )
    torch.cuda.set_stream(torch.cuda.Stream())
    for case in product(SHAPES, SETTINGS):
        rank(*case)
