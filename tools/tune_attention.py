"""Rank the attention kernels' settings at gpt-oss's and Gemma 4's shapes, for runtime/kernels/tuning.py.

    python -m tools.tune_attention

A time is in microseconds, with an FP8 KV cache. The shipped setting has a star, and each other one is checked
against it.
"""

import multiprocessing
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from llmctl.runtime.kernels import attention
from llmctl.runtime.kernels.tuning import DecodeTiles, PrefillTiles, decode_tiles, prefill_tiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import attention_case, poisoned_output, relative_error
from tools.tune_kernels import microseconds

GPU, BF16 = torch.device("cuda"), torch.bfloat16
Tiles = DecodeTiles | PrefillTiles


class Load(NamedTuple):
    op: PagedAttention
    window: int
    decodes: tuple[int, ...]
    chunks: tuple[tuple[int, int], ...]
    candidates: list[Tiles]


_D, _P = DecodeTiles, PrefillTiles
GPT_OSS = PagedAttention(0, 64, 8, 64, learned_sinks=1)
GEMMA_SLIDING, GEMMA_FULL = PagedAttention(0, 32, 16, 256), PagedAttention(0, 32, 4, 512)
NARROW_DECODES: list[Tiles] = [_D(64, 1, 5), _D(64, 2, 5), _D(64, 2, 7), _D(64, 4, 7)]
NARROW_PREFILLS: list[Tiles] = [
    _P(128, 128, 8, 3),
    _P(128, 64, 4, 3),
    _P(128, 64, 8, 3, 128),
    _P(64, 64, 4, 3),
]
WIDE_PREFILLS: list[Tiles] = [
    _P(64, 32, 8, 2, None, 8),
    _P(64, 64, 8, 1, None, 8),
    _P(32, 64, 8, 1, None, 16),
]
LOADS = {
    "gpt-oss 256x1500": Load(GPT_OSS, 0, (1500,) * 256, (), NARROW_DECODES),
    "gpt-oss 64x8700": Load(GPT_OSS, 0, (8700,) * 64, (), NARROW_DECODES),
    "gpt-oss 1x200": Load(GPT_OSS, 0, (200,), (), NARROW_DECODES),
    "gpt-oss sliding 256x1500": Load(GPT_OSS, 128, (1500,) * 256, (), NARROW_DECODES),
    "gpt-oss sliding 1x200": Load(GPT_OSS, 128, (200,), (), [*NARROW_DECODES, _D(64, 4, 5, 32)]),
    "gpt-oss prompt 8192": Load(GPT_OSS, 0, (), ((0, 8192),), NARROW_PREFILLS),
    "gpt-oss prompt 4096+4096": Load(GPT_OSS, 0, (), ((4096, 4096),), NARROW_PREFILLS),
    "gpt-oss sliding prompt 8192": Load(GPT_OSS, 128, (), ((0, 8192),), NARROW_PREFILLS),
    "gemma sliding 64x1500": Load(GEMMA_SLIDING, 1024, (1500,) * 64, (), [_D(32, 4, 5), _D(64, 8, 5)]),
    "gemma full 64x4096": Load(GEMMA_FULL, 0, (4096,) * 64, (), [_D(32, 4, 5), _D(64, 8, 5)]),
    "gemma full prompt 4096": Load(GEMMA_FULL, 0, (), ((0, 4096),), WIDE_PREFILLS),
}


def settings(load: Load) -> list[Tiles]:
    """The shipped one first. A candidate that does not split contexts splits them as that one does."""
    op = load.op
    if load.chunks:
        return [prefill_tiles(GPU, BF16, op.head_dim), *load.candidates]
    shipped = decode_tiles(GPU, BF16, len(load.decodes) * op.num_kv_heads, op.head_dim, load.window)
    return [shipped, *(each._replace(splits=max(each.splits, shipped.splits)) for each in load.candidates)]


def launch(load: Load, tiles: Tiles) -> tuple[partial, torch.Tensor]:
    torch.manual_seed(0)
    op, where = load.op, {"dtype": BF16, "cache_dtype": FP8, "device": GPU, "window": (load.window, 0)}
    span = tiles.span(op.num_heads // op.num_kv_heads) if load.chunks else 1
    qkv, state = attention_case(op, load.decodes, load.chunks, span=span, **where)
    attend, out = (
        attention.attend_spans if load.chunks else attention.attend_decodes,
        poisoned_output(op, qkv),
    )
    run = partial(attend, op, out, qkv, state, tiles)
    run()
    return run, out


def compile_one(name: str, index: int) -> None:
    load = LOADS[name]
    with suppress(Exception):  # It fails again when it is measured, and is reported there.
        launch(load._replace(decodes=load.decodes[:1]), settings(load)[index])


def rank(name: str) -> None:
    load, times, expected = LOADS[name], {}, None
    for tiles in settings(load):
        label = ",".join(map(str, tiles)) + "*" * (expected is None)
        try:
            run, out = launch(load, tiles)
            expected = out if expected is None else expected
            times[label + " WRONG" * (not relative_error(out, expected) < 1e-2)] = microseconds(run)
        except Exception as error:
            times[f"{label} {type(error).__name__}"] = torch.inf
    print(
        f"{name}:",
        " | ".join(f"{each} {times[each]:.1f}" for each in sorted(times, key=times.get)),
        flush=True,
    )


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(min(16, multiprocessing.cpu_count())) as pool:
        pool.starmap(
            compile_one, [(name, at) for name in LOADS for at in range(len(LOADS[name].candidates) + 1)], 1
        )
    torch.cuda.set_stream(torch.cuda.Stream())
    for each in LOADS:
        rank(each)
