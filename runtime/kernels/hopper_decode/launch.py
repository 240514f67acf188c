"""Launches the kernel."""

from functools import cache

import torch
from triton.language import constexpr

from llmctl.runtime.kernels.attention_args import ARRIVALS, AttentionParams, AttentionState
from llmctl.runtime.kernels.common import multiprocessors
from llmctl.runtime.kernels.hopper_decode.kernel import hopper_decode_attention_kernel
from llmctl.runtime.kernels.hopper_decode.shares import Constants
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.tuning.attention import FusedTiles

TILE_BYTES = 4096
"""Of a warp's keys. With their values they fill 64 of a thread's registers."""


def attend_decodes_on_hopper(
    op: AttentionParams, out: torch.Tensor, qkv: torch.Tensor, step: AttentionState, tiles: FusedTiles
) -> None:
    """Also caches the keys and values. The step must have no chunks."""
    partials, arrivals = step.workspace[:-ARRIVALS], step.workspace[-ARRIVALS:].view(torch.int32)
    room = len(partials) // (2 * op.num_heads * (op.head_dim + 4))
    resident = min(tiles.resident * multiprocessors(qkv.device), ARRIVALS)
    programs = max(1, min(resident // op.num_kv_heads, room))
    k_scale, v_scale = op.cache_scales(step.cache)
    shape = step.rope.shape[1], step.cache.shape[3], step.cache.itemsize, *step.window.tolist()
    launch(hopper_decode_attention_kernel, (op.num_kv_heads, programs))(
        out, qkv, step.cache, step.positions, step.slots, step.blocks, step.decodes, step.rope, step.qk_norm,
        step.sink_logits, partials, arrivals, len(step.decodes), float(op.q_gain), float(op.k_gain),
        1 / k_scale, op.v_gain / v_scale, float(op.qk_norm_eps), *op.scales(step.cache), op.gate_gain or None,
        _constants(op, tiles, *shape),
        num_warps=tiles.warps, maxnreg=tiles.registers, launch_pdl=True,
    )  # fmt: skip


@cache
def _constants(
    op: AttentionParams, tiles: FusedTiles, rotated: int, page: int, itemsize: int, window: int, sinks: int
) -> Constants:
    values = Constants(
        HEADS=op.num_heads, KV_HEADS=op.num_kv_heads, GROUP=op.num_heads // op.num_kv_heads, DIMS=op.head_dim,
        QUERY=op.query_width, ROTATED=rotated, WINDOW=window, SINKS=sinks if window else 0, PAGE=page,
        PACKED=4 // itemsize, BATCH_BITS=tiles.batch.bit_length() - 1, WARPS=tiles.warps,
        KEYS=min(page, TILE_BYTES // (op.head_dim * itemsize)),
    )  # fmt: skip
    return Constants(*map(constexpr, values))
