"""The experts' two GEMMs for a prompt's many rows, with FP8 weights in whole 128x128 blocks.

Each group's sum moves to float32 with its scales. Leaving it in the tensor cores, in units of the current
scale, would be a quarter faster, but has more than twice the error. Without the general kernel's masks and
64-bit offsets, these spill far fewer registers.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from llmctl.runtime.kernels.activation import gated
from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.expert_tiles import BlockTiles
from llmctl.runtime.kernels.group_scales import GROUP, new_groups, quantize_rows
from llmctl.runtime.kernels.grouped_gemm import Rows, find_tile, most_tiles
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.routing import Routes
from llmctl.runtime.weights.experts import ExpertWeights

LOOP = 4096
"""A program of the down GEMM takes blocks of columns until it has gone through about so many inputs."""


@triton.jit(do_not_specialize=["tokens"])
def block_gate_up_kernel(
    out, out_scales, x, x_scales, weight, scales, counts, members, tokens,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    GELU: tl.constexpr, ROWS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One group of outputs for a tile of an expert's tokens. Rows past the last repeat it."""
    ACROSS: tl.constexpr = WIDTH // GROUP
    GROUPS: tl.constexpr = DEPTH // GROUP
    await_inputs(CHAINED)
    expert, count, before, index = find_tile(counts, EXPERTS, LANES, ROWS, ACROSS)
    if count == 0:
        return
    places = index % tl.cdiv(count, ROWS) * ROWS + tl.arange(0, ROWS)
    block, live, places = index // tl.cdiv(count, ROWS), places < count, tl.minimum(places, count - 1)
    sources = tl.load(members + expert * tokens + places, cache_modifier=".cg") // TOP_K
    lanes = tl.arange(0, GROUP)
    inputs, within = sources[:, None] * DEPTH + lanes[None, :], lanes[:, None] * DEPTH + lanes[None, :]
    weight += (expert * 2 * ACROSS + block).to(tl.int64) * (GROUP * DEPTH)
    scales += (expert * 2 * ACROSS + block) * GROUPS
    x_scales += sources * GROUPS
    gate = tl.zeros([ROWS, GROUP], tl.float32)
    up = gate
    row_scales = tl.load(x_scales)
    gate_scales, up_scales = row_scales * tl.load(scales), row_scales * tl.load(scales + ACROSS * GROUPS)
    for group in range(GROUPS):
        a = tl.load(x + group * GROUP + inputs)
        gate_weights = tl.load(weight + group * GROUP + within)
        up_weights = tl.load(weight + (WIDTH * DEPTH + group * GROUP) + within)
        more = group + 1 < GROUPS  # The next group's scales load during this one's GEMMs.
        row_scales = tl.load(x_scales + group + 1, more, 1.0)
        gate_next = row_scales * tl.load(scales + group + 1, more, 1.0)
        up_next = row_scales * tl.load(scales + ACROSS * GROUPS + group + 1, more, 1.0)
        gate += tl.dot(a, gate_weights.T) * gate_scales[:, None]
        up += tl.dot(a, up_weights.T) * up_scales[:, None]
        gate_scales, up_scales = gate_next, up_next
    codes, found = quantize_rows(gated(gate, up, GELU))
    tl.store(out_scales + (before + places) * ACROSS + block, found, live)
    tl.store(
        out + block * GROUP + ((before + places)[:, None] * WIDTH + lanes[None, :]), codes, live[:, None]
    )


@triton.jit(do_not_specialize=["tokens"])
def block_down_kernel(
    out, x, x_scales, weight, scales, counts, members, tokens,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, SHARES: tl.constexpr, STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The depth is too short to fill a pipeline, so one loop goes through a share of all the columns.

    `x` and `weight` are descriptors. The routes were final before the kernel that precedes this one began.
    """
    BLOCKS: tl.constexpr = WIDTH // GROUP // SHARES
    GROUPS: tl.constexpr = DEPTH // GROUP
    expert, count, before, index = find_tile(counts, EXPERTS, LANES, ROWS, SHARES)
    if count == 0:
        return
    row, first_block = index % tl.cdiv(count, ROWS) * ROWS, index // tl.cdiv(count, ROWS) * BLOCKS
    live, places = row + tl.arange(0, ROWS) < count, tl.minimum(row + tl.arange(0, ROWS), count - 1)
    assignments = tl.load(members + expert * tokens + places, cache_modifier=".cg")
    targets = assignments[:, None] * WIDTH + tl.arange(0, GROUP)[None, :]
    x_scales += (before + places) * GROUPS
    scales += (expert * (WIDTH // GROUP) + first_block) * GROUPS
    acc = tl.zeros([ROWS, GROUP], tl.float32)
    await_inputs(CHAINED)
    for step in tl.range(BLOCKS * GROUPS, num_stages=STAGES):
        group, column = step - step // GROUPS * GROUPS, (first_block + step // GROUPS) * GROUP
        a, w = x.load([before + row, group * GROUP]), weight.load([expert * WIDTH + column, group * GROUP])
        acc += tl.dot(a, w.T) * (tl.load(x_scales + group) * tl.load(scales + step))[:, None]
        if group == GROUPS - 1:
            tl.store(out + column + targets, acc.to(out.dtype.element_ty), live[:, None])
            acc = tl.zeros([ROWS, GROUP], tl.float32)


def block_experts(
    out: torch.Tensor,
    x: Rows,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    routes: Routes,
    tiles: tuple[BlockTiles, BlockTiles],
    gelu: bool,
) -> None:
    """`out` gets a row for each assignment."""
    (experts, _, inner, hidden), (tokens, top_k) = gate_up.weight.shape, routes.gates.shape
    (first, second), rows, size = tiles, len(out), GROUP.value
    routing = routes.counts, routes.members, tokens, experts, triton.next_power_of_2(experts)
    codes, scales = new_groups(out, rows, inner)
    launch(block_gate_up_kernel, (most_tiles(rows, experts, first.rows) * inner // size,))(
        codes, scales, *x, gate_up.weight, gate_up.block_scales, *routing, top_k, inner, hidden, gelu,
        first.rows, num_warps=first.warps, num_stages=first.stages, **chained(out.device),
    )  # fmt: skip
    shares = hidden // size // math.gcd(hidden // size, triton.next_power_of_2(triton.cdiv(LOOP, inner)))
    launch(block_down_kernel, (most_tiles(rows, experts, second.rows) * shares,))(
        out, TensorDescriptor.from_tensor(codes, [second.rows, size]), scales,
        TensorDescriptor.from_tensor(down.weight.view(-1, inner), [size, size]), down.block_scales,
        *routing, hidden, inner, second.rows, shares, second.stages,
        num_warps=second.warps, **chained(out.device),
    )  # fmt: skip
