"""Launches the kernel."""

from functools import cache

import torch
from triton.language import constexpr

from llmctl.runtime.kernels.attention_args import AttentionParams, AttentionState
from llmctl.runtime.kernels.common import multiprocessors
from llmctl.runtime.kernels.hopper_prefill.kernel import hopper_prefill_kernel
from llmctl.runtime.kernels.hopper_prefill.tasks import Constants
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.tuning.attention import HopperTiles


def attend_spans_on_hopper(
    op: AttentionParams, out: torch.Tensor, qkv: torch.Tensor, step: AttentionState, tiles: HopperTiles
) -> None:
    """A span's positions must follow one another, and its queries must not have been rotated."""
    programs = min(multiprocessors(qkv.device), len(step.spans) * op.num_kv_heads)
    # A warpgroup's arguments can't be None.
    qk_norm, sink_logits = (step.rope if each is None else each for each in (step.qk_norm, step.sink_logits))
    launch(hopper_prefill_kernel, (programs,))(
        out, qkv, step.cache, step.positions, step.blocks, step.spans, len(step.spans), step.rope, qk_norm,
        sink_logits, float(op.q_gain), float(op.qk_norm_eps), *op.scales(step.cache), float(op.gate_gain),
        _constants(op, tiles, step.rope.shape[1], step.cache.shape[3], *step.window.tolist()),
        num_warps=4, launch_pdl=True,
    )  # fmt: skip


@cache
def _constants(
    op: AttentionParams, tiles: HopperTiles, rotated: int, page: int, window: int, sinks: int
) -> Constants:
    values = Constants(
        HEADS=op.num_heads, KV_HEADS=op.num_kv_heads, GROUP=op.num_heads // op.num_kv_heads, DIMS=op.head_dim,
        QUERY=op.query_width, ROTATED=rotated, NORMED=bool(op.qk_norm_eps),
        LEARNED_SINKS=bool(op.learned_sinks), WINDOW=window, SINKS=sinks if window else 0, PAGE=page,
        PIECE=min(page, tiles.keys), KEYS=tiles.keys, STAGES=tiles.stages, REGISTERS=tiles.registers,
        PINGPONG=tiles.pingpong, SPLIT=tiles.split_queries, HELD=tiles.held, LAZY=tiles.lazy,
    )  # fmt: skip
    return Constants(*map(constexpr, values))
