"""Check and time attention's settings with an FP8 KV cache, for runtime/kernels/tuning/attention.py.

    python -m tools.tune_attention [prefill cudnn small_batches decode]

A trial includes RoPE and the write to the KV cache, since the prefill kernels divide that work differently.
"""

from functools import cache, lru_cache, partial
from itertools import product

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.kernels import attention
from llmctl.runtime.kernels.attention_args import AttentionState
from llmctl.runtime.kernels.hopper_decode.launch import attend_decodes_on_hopper
from llmctl.runtime.kernels.tuning.attention import (
    FUSED_DECODE,
    HOPPER_PREFILL,
    MAX_SPLITS,
    DecodeTiles,
    FusedTiles,
    HopperTiles,
    PrefillTiles,
)
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from tests.kernel_cases import attention_case, poisoned_output, relative_error
from tools.trials import BF16, DEVICE, Candidates, Trial, main, tensor

OP = PagedAttention(0, 32, 8, 128, output_scale=0.01)
MODELS = {
    "Llama-3.1-8B": OP,
    "gpt-oss-20b": PagedAttention(0, 64, 8, 64, learned_sinks=1),
    "Qwen3-30B-A3B": PagedAttention(0, 32, 4, 128, qk_norm_eps=1e-6),
    "Qwen3.6-35B-A3B": PagedAttention(0, 16, 2, 256, qk_norm_eps=1e-6, gate_gain=1.0),
}
Load = tuple[tuple[int, ...], tuple[tuple[int, int], ...]]
"""The lengths of the decodes, and each chunk's cached and new tokens."""
Tiles = DecodeTiles | FusedTiles | PrefillTiles | HopperTiles
SMALL_DECODES, SMALL_CHUNKS = ((70, 900), ()), ((), ((3, 70), (500, 300)))


GENERAL = dict.fromkeys((64, 128), PrefillTiles(128, 64, 8, 2, 128)) | {256: PrefillTiles(128, 64, 8, 2)}
MULTIPROCESSORS = 132
"""Candidates are listed before the processes fork, so the GPU can't be asked."""
LAYERS = 6
"""So many layers' weights don't fit the L2 cache."""


@lru_cache(maxsize=LAYERS + 1)
def step(op: PagedAttention, load: Load, layer: int = 0) -> tuple[torch.Tensor, AttentionState]:
    span = GENERAL[op.head_dim].span(op.num_heads // op.num_kv_heads)
    rotated = op.head_dim // 4 if op.gate_gain else op.head_dim
    return attention_case(op, *load, span=span, dtype=BF16, cache_dtype=FP8, device=DEVICE, rotated=rotated)


def attend(
    op: PagedAttention, tiles: Tiles, out: torch.Tensor, qkv: torch.Tensor, state: AttentionState
) -> None:
    if isinstance(tiles, FusedTiles):
        attend_decodes_on_hopper(op, out, qkv, state, tiles)
    elif isinstance(tiles, DecodeTiles):
        attention.rotate_and_cache(op, qkv, state)
        attention.attend_decodes(op, out, qkv, state, tiles)
    else:
        attention.rotate_and_cache(op, qkv, state, chunks=isinstance(tiles, PrefillTiles))
        attention.attend_spans(op, out, qkv, state, tiles)


def error_of(op: PagedAttention, tiles: Tiles) -> float:
    qkv, state = step(op, SMALL_DECODES if isinstance(tiles, DecodeTiles | FusedTiles) else SMALL_CHUNKS)
    expected, out = poisoned_output(op, qkv), poisoned_output(op, qkv)
    op.reference(expected, qkv, *state._replace(cache=state.cache.clone()))
    attend(op, tiles, out, qkv.clone(), state)
    return relative_error(out, expected)


def amount(op: PagedAttention, load: Load) -> float:
    """The bytes that decodes read, or the operations of chunks."""
    pairs = sum((cached + new / 2) * new for cached, new in load[1])
    return (sum(load[0]) * 2 * op.num_kv_heads + pairs * 4 * op.num_heads) * op.head_dim


def trial(op: PagedAttention, load: Load, tiles: Tiles) -> Trial:
    error, (qkv, state) = error_of(op, tiles), step(op, load)
    return Trial(partial(attend, op, tiles, poisoned_output(op, qkv), qkv, state), amount(op, load), error)


def usual_decode(op: PagedAttention, count: int) -> DecodeTiles:
    splits = 2 * MULTIPROCESSORS // (count * op.num_kv_heads)
    return DecodeTiles(64, 4, 5, max(1, min(MAX_SPLITS, splits)))


def fused(count: int) -> list[FusedTiles]:
    found = [*FUSED_DECODE, *(tiles._replace(resident=2 * tiles.resident // 3) for tiles in FUSED_DECODE[1:])]
    return [tiles for tiles in found if count <= tiles.batch]


def prefill(quick: bool) -> Candidates:
    loads = {
        "8192 after 24576": ((24576, 8192),),
        "8192": ((0, 8192),),
        "4x2048": ((0, 2048),) * 4,
        "64x128": ((0, 128),) * 64,
        "1000 beside 32 single tokens": ((1100, 1),) * 32 + ((0, 1000),),
    }
    for (model, op), (name, chunks) in product(MODELS.items(), loads.items()):
        load, first = SMALL_CHUNKS if quick else ((), chunks), HOPPER_PREFILL[op.head_dim, 1]
        others = [first._replace(pingpong=not first.pingpong), first._replace(lazy=not first.lazy)]
        others += [first._replace(held=0, registers=208)]
        others += [first._replace(split_queries=not first.split_queries, stages=2, held=0)]
        for tiles in (GENERAL[op.head_dim], first, *others):
            yield f"{model} {name}", tiles, partial(trial, op, load, tiles)


def cudnn(quick: bool) -> Candidates:
    """A yardstick for `prefill`: 16-bit keys in one piece, with no RoPE, gathering, sinks or gate."""

    def timed(op: PagedAttention, tokens: int) -> Trial:
        heads = enumerate((op.num_heads, op.num_kv_heads, op.num_kv_heads))
        qkv = [tensor((1, tokens, count, op.head_dim), BF16, copy).transpose(1, 2) for copy, count in heads]

        def run() -> None:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

        return Trial(run, amount(op, ((), ((0, tokens),))))

    for (model, op), tokens in product(MODELS.items(), () if quick else (8192, 32768)):
        yield f"{model} {tokens}", "cuDNN", partial(timed, op, tokens)


def small_batches(quick: bool) -> Candidates:
    """Llama's attention between its two GEMMs, which it may overlap. None is the GEMMs alone."""

    @cache
    def linear(width: int, layer: int) -> Fp8Linear:
        return Fp8Linear("", tensor((width, 4096), FP8, layer), None, 0.01, 0.006, (1, 1))

    def timed(load: Load, tiles: Tiles | None) -> Trial:
        ops, error = GpuOps(BF16, torch.device(DEVICE)), error_of(OP, tiles) if tiles else 0.0
        x, out = (tensor((128, 4096), FP8, copy)[: len(load[0])] for copy in range(2))
        states = [step(OP, load, layer)[1] for layer in range(LAYERS)]

        def run() -> None:
            for layer, state in enumerate(states):
                qkv = ops.linear(x, linear(6144, layer))
                if tiles:
                    attend(OP, tiles, out, qkv, state)
                ops.linear(out, linear(4096, layer))

        return Trial(run, amount(OP, load) * bool(tiles) + 10240 * 4096, error, LAYERS)

    for count, length in product((1, 8, 32), (200, 1100)):
        for tiles in (None, usual_decode(OP, count), *fused(count)):
            yield f"Llama {count}x{length}", tiles, partial(timed, ((length,) * count, ()), tiles)


def decode(quick: bool) -> Candidates:
    loads = {"256x1500": (1500,) * 256, "512x1500": (1500,) * 512, "64x8700": (8700,) * 64, "1x200": (200,)}
    for (model, op), (name, lengths) in product(MODELS.items(), loads.items()):
        load = SMALL_DECODES if quick else (lengths, ())
        base = usual_decode(op, len(lengths))
        found = [base._replace(warps=2), base._replace(stages=7), base._replace(keys=32, warps=2)]
        found += [base._replace(splits=splits) for splits in (1, 2, 4, 8)]
        for tiles in dict.fromkeys((base, *found, *fused(len(lengths)))):
            yield f"{model} {name}", tiles, partial(trial, op, load, tiles)


if __name__ == "__main__":
    main(__spec__.name, ["prefill", "cudnn", "small_batches", "decode"])
