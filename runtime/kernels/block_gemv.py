"""One token times FP8 weights in blocks: a dense matrix, and the token's experts.

With one row, each launch costs about as much as its work. So these kernels round their own input, and the
experts' last one also sums them. A program holds all of its weights in registers, and where it can, loads
them while the kernel before it still runs.
"""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.expert_tiles import GemvTiles
from llmctl.runtime.kernels.group_scales import GROUP, quantize_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.routing import Routes
from llmctl.runtime.weights.experts import ExpertWeights


@triton.jit
def load_weights(
    weight, scales, matrices, groups, live,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """This program's `[groups, COLUMNS, 128]` codes and their scales. Each group names its own matrix."""
    first = tl.program_id(0) * COLUMNS
    starts = weight + (matrices.to(tl.int64) * WIDTH + first) * DEPTH + groups * GROUP
    within = tl.arange(0, COLUMNS)[None, :, None] * DEPTH + tl.arange(0, GROUP)[None, None, :]
    codes = tl.load(starts[:, None, None] + within, live[:, None, None], 0.0, eviction_policy="evict_first")
    blocks = (matrices * tl.cdiv(WIDTH, GROUP) + first // GROUP) * (DEPTH // GROUP) + groups
    return codes, tl.load(scales + blocks, live, other=0.0)


@triton.jit
def load_input(x, groups, live):
    """The `[groups, 128]` float32 values that are left of `x` once it is quantized."""
    values = tl.load(x + groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], live[:, None], other=0.0)
    codes, scales = quantize_rows(values.to(tl.float32))
    return codes.to(tl.float32) * scales[:, None]


@triton.jit
def sum_products(codes, scales, values):
    return tl.sum(tl.sum(codes.to(tl.float32) * (values * scales[:, None])[:, None, :], axis=2), axis=0)


@triton.jit
def gemv_kernel(
    out, x, weight, scales, bias, choices, gates,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With `choices`, the sum over the chosen experts: their rows of `x`, end to end, are one long input."""
    ACROSS: tl.constexpr = DEPTH // GROUP
    groups = tl.arange(0, GROUPS)
    live, matrices = groups < TOP_K * ACROSS, tl.zeros([GROUPS], tl.int32)
    if choices is not None:  # They are final, since the kernel before this one has waited for them.
        matrices = tl.load(choices + groups // ACROSS, live, other=0, cache_modifier=".cg")
    codes, blocks = load_weights(weight, scales, matrices, groups % ACROSS, live, WIDTH, DEPTH, COLUMNS)
    await_inputs(CHAINED)
    if gates is not None:
        blocks *= tl.load(gates + groups // ACROSS, live, other=0.0)
    total = sum_products(codes, blocks, load_input(x, groups, live))
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if bias is not None:
        total += tl.load(bias + columns).to(tl.float32)
    tl.store(out + columns, total)


@triton.jit
def gated_gemv_kernel(
    out, x, weight, scales, choices,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr, GROUPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    groups = tl.arange(0, GROUPS)
    live = groups < DEPTH // GROUP
    await_inputs(CHAINED)
    matrices = 2 * tl.load(choices + tl.program_id(1)) + tl.zeros([GROUPS], tl.int32)
    gate, gate_blocks = load_weights(weight, scales, matrices, groups, live, WIDTH, DEPTH, COLUMNS)
    up, up_blocks = load_weights(weight, scales, matrices + 1, groups, live, WIDTH, DEPTH, COLUMNS)
    values = load_input(x, groups, live)
    result = gated(sum_products(gate, gate_blocks, values), sum_products(up, up_blocks, values), False)
    tl.store(out + tl.program_id(1) * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), result)


def gemv(
    out: torch.Tensor, x: torch.Tensor, weights: ExpertWeights, routes: Routes | None, tiles: GemvTiles
) -> None:
    """`x` has a row for each of the token's experts, or without routes just one."""
    width, depth = weights.weight.shape[2:]
    launch(gemv_kernel, (width // tiles.columns,))(
        out, x, weights.weight, weights.block_scales, weights.bias,
        routes and routes.choices, routes and routes.gates, width, depth, len(x),
        tiles.columns, triton.next_power_of_2(x.numel() // GROUP.value),
        num_warps=tiles.warps, **chained(x.device),
    )  # fmt: skip


def gated_gemv(x: torch.Tensor, weights: ExpertWeights, routes: Routes, tiles: GemvTiles) -> torch.Tensor:
    """The float32 `[top_k, out]` activations of the token's experts."""
    width, depth = weights.weight.shape[2:]
    out = x.new_empty((routes.choices.numel(), width), dtype=torch.float32)
    launch(gated_gemv_kernel, (width // tiles.columns, len(out)))(
        out, x, weights.weight, weights.block_scales, routes.choices, width, depth,
        tiles.columns, triton.next_power_of_2(depth // GROUP.value),
        num_warps=tiles.warps, **chained(x.device),
    )  # fmt: skip
    return out
