"""Launches the paged attention plugin's kernels."""

from typing import Any

import torch
from triton import next_power_of_2

from llmctl.runtime.kernels.attention_args import ARRIVALS, AttentionParams, AttentionState
from llmctl.runtime.kernels.common import chained
from llmctl.runtime.kernels.decode_attention import decode_attention_kernel, merge_attention_kernel
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.prefill_attention import prefill_attention_kernel
from llmctl.runtime.kernels.rope_cache import rope_cache_kernel
from llmctl.runtime.kernels.tuning.attention import (
    MAX_SPLITS,
    DecodeTiles,
    HopperTiles,
    PrefillTiles,
    decode_tiles,
    fused_tiles,
    hopper_tiles,
    prefill_tiles,
)
from llmctl.runtime.weights.fp8 import FP8


def paged_attention(op: AttentionParams, out: torch.Tensor, qkv: torch.Tensor, step: AttentionState) -> None:
    if fused := fused_tiles(op, qkv, step):  # Gluon is experimental, so nothing else depends on its import.
        from llmctl.runtime.kernels.hopper_decode.launch import attend_decodes_on_hopper

        attend_decodes_on_hopper(op, out, qkv, step, fused)
        return
    window = int(step.window[0])
    # Hopper's own kernel reads all keys from the KV cache, which those of a tree of drafts don't reach.
    general = len(step.trees) or op.k_as_v or qkv.dtype == torch.float32
    hopper = None if general else hopper_tiles(step.cache, step.rope.shape[1], window)
    qkv = rotate_and_cache(op, qkv, step, chunks=not hopper)
    if len(step.decodes):
        programs = len(step.decodes) * op.num_kv_heads
        attend_decodes(op, out, qkv, step, decode_tiles(step.cache, qkv.dtype, programs, window))
    if len(step.spans):
        attend_spans(op, out, qkv, step, hopper or prefill_tiles(qkv.device, qkv.dtype, op.head_dim))


def rotate_and_cache(
    op: AttentionParams, x: torch.Tensor, step: AttentionState, *, chunks: bool = True
) -> torch.Tensor:
    """Returns what the other kernels read. That is `x` itself, unless it has no room for the values."""
    k_scale, v_scale = op.cache_scales(step.cache)
    qkv = x.new_empty((len(x), x.shape[1] + op.num_kv_heads * op.head_dim)) if op.k_as_v else x
    # A norm undoes a gain before it, except that the gain dwarfs its epsilon.
    v_gain, v_eps = (1.0, op.qk_norm_eps / op.v_gain**2) if op.v_norm else (op.v_gain, None)
    launch(rope_cache_kernel, (len(x),))(
        qkv, x if op.k_as_v else None, step.cache, step.rope, step.positions, step.slots, step.qk_norm,
        len(step.decodes), op.q_gain, op.k_gain, v_gain / v_scale, 1 / k_scale, op.qk_norm_eps, v_eps,
        ROTATED=step.rope.shape[1], Q_TILE=next_power_of_2(op.num_heads),
        KV_TILE=next_power_of_2(op.num_kv_heads), CHUNKS=chunks, **_shape(op, step),
        num_warps=4 if op.head_dim <= 128 else 8,
    )  # fmt: skip
    return qkv


def attend_decodes(
    op: AttentionParams,
    out: torch.Tensor,
    qkv: torch.Tensor,
    step: AttentionState,
    tiles: DecodeTiles,
) -> None:
    shape, count = _shape(op, step), len(step.decodes)
    score_scale, out_scale = op.scales(step.cache)
    room = (len(step.workspace) - ARRIVALS) // (count * op.num_heads * (shape["DIMS"] + 4))
    splits = max(1, min(tiles.splits, room))
    pairs = qkv.is_cuda and step.cache.dtype == FP8 and op.head_dim == shape["DIMS"] >= 32
    launch(decode_attention_kernel, (count * op.num_kv_heads, splits))(
        out, qkv, step.cache, step.positions, step.blocks, step.decodes, step.workspace, splits,
        score_scale, out_scale, op.gate_gain or None, step.sink_logits,
        KEYS=min(tiles.keys, shape["PAGE"]), PAIRS=pairs,
        ROWS=max(16, next_power_of_2(op.num_heads // op.num_kv_heads)),
        num_warps=tiles.warps, num_stages=tiles.stages, **shape, **_window(step),
    )  # fmt: skip
    if splits > 1:
        launch(merge_attention_kernel, (count * op.num_heads,))(
            out, qkv if op.gate_gain else None, step.workspace, splits, out_scale, op.gate_gain or None,
            op.num_heads, op.num_kv_heads, op.head_dim, shape["DIMS"], MAX_SPLITS,
            **chained(qkv.device),
        )  # fmt: skip


def attend_spans(
    op: AttentionParams,
    out: torch.Tensor,
    qkv: torch.Tensor,
    step: AttentionState,
    tiles: PrefillTiles | HopperTiles,
) -> None:
    """No span may be longer than `tiles.span` allows."""
    if isinstance(tiles, HopperTiles):  # Gluon is experimental, so nothing else depends on its import.
        from llmctl.runtime.kernels.hopper_prefill.launch import attend_spans_on_hopper

        attend_spans_on_hopper(op, out, qkv, step, tiles)
        return
    shape = _shape(op, step)
    launch(prefill_attention_kernel, (len(step.spans) * tiles.pieces * op.num_kv_heads,))(
        out, qkv, step.cache, step.positions, step.blocks, step.spans,
        step.trees if len(step.trees) else None, *op.scales(step.cache), op.gate_gain or None,
        step.sink_logits,
        ROWS=tiles.rows, KEYS=tiles.keys, CACHED_KEYS=min(tiles.keys, shape["PAGE"]), PIECES=tiles.pieces,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers, **shape, **_window(step),
    )  # fmt: skip


def _shape(op: AttentionParams, step: AttentionState) -> dict[str, Any]:
    return {
        "HEADS": op.num_heads,
        "KV_HEADS": op.num_kv_heads,
        "HEAD_DIM": op.head_dim,
        "QUERY": op.query_width,
        "DIMS": max(16, next_power_of_2(op.head_dim)),
        "PAGE": step.cache.shape[3],
        **chained(step.cache.device),
    }


def _window(step: AttentionState) -> dict[str, Any]:
    return dict(zip(("WINDOW", "SINKS"), step.window.tolist(), strict=True))
