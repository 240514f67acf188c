"""Sending tokens to their experts and summing what comes back, without a wait for the host.

An *assignment* is one token's visit to one expert, numbered `token * top_k + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow
from llmctl.runtime.kernels.expert_tiles import RouterTiles
from llmctl.runtime.kernels.group_scales import GROUP, new_groups, quantize_rows
from llmctl.runtime.kernels.int4 import prefetch
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.weights.experts import ExpertWeights
from llmctl.runtime.weights.fp8 import FP8

SUM_BLOCK = 512
MOST_LOGITS = 2048
"""That one program chooses among. More would not fit its registers."""


class Router(NamedTuple):
    weight: torch.Tensor
    """`[experts, hidden]`."""
    bias: torch.Tensor | None
    top_k: int
    renormalize: bool
    gate_scales: torch.Tensor | None = None
    """`[experts]`, float32: each multiplies that expert's gates."""


class Routes(NamedTuple):
    counts: torch.Tensor
    """`[experts]`: how many assignments each has."""
    members: torch.Tensor
    """`[experts, tokens]`: each row starts with that expert's assignments, in no fixed order."""
    gates: torch.Tensor
    """`[tokens, top_k]`: each assignment's weight in its token's sum."""
    choices: torch.Tensor
    """`[tokens, top_k]`: each assignment's expert."""


@triton.jit(do_not_specialize=["tokens"])
def router_kernel(
    logits, counts, codes, code_scales, x, weight, input_scale, tokens,
    EXPERTS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SHARE: tl.constexpr, PTX: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The logits' partial sums over each `SHARE` of the depth. Further programs quantize `x` meanwhile."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first, lanes = tl.program_id(1) * SHARE, tl.arange(0, GROUP)[None, :]
    if tl.program_id(2) * COLUMNS < EXPERTS:
        experts = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        weights = weight + tl.minimum(experts, EXPERTS - 1)[:, None] * DEPTH
        if PTX:
            prefetch(weights + tl.minimum(first + tl.arange(0, 4)[None, :] * 32, DEPTH - 1))
        await_inputs(CHAINED)
        tl.store(counts + experts, 0, (experts < EXPERTS) & (tl.program_id(0) + tl.program_id(1) == 0))
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, SHARE, GROUP):
            depth = first + start + lanes
            a = tl.load(x + rows[:, None] * DEPTH + depth, (rows[:, None] < tokens) & (depth < DEPTH), 0.0)
            acc = tl.dot(a, tl.load(weights + depth, depth < DEPTH, 0.0).T, acc, input_precision="ieee")
        at = (rows[:, None] * tl.num_programs(1) + tl.program_id(1)) * EXPERTS + experts[None, :]
        tl.store(logits + at, acc, (rows[:, None] < tokens) & (experts[None, :] < EXPERTS))
    elif codes is not None:
        await_inputs(CHAINED)
        for start in tl.range(first, tl.minimum(first + SHARE, DEPTH), GROUP, num_stages=3):
            places = rows[:, None] * DEPTH + start + lanes
            inside = (rows[:, None] < tokens) & (start + lanes < DEPTH)
            values = tl.load(x + places, inside, other=0.0).to(tl.float32)
            if input_scale is None:
                rounded, scales = quantize_rows(values)
                tl.store(code_scales + rows * tl.cdiv(DEPTH, GROUP) + start // GROUP, scales, rows < tokens)
            else:
                rounded = narrow(values * (1.0 / tl.load(input_scale)), tl.float8e4nv)
            tl.store(codes + places, rounded, inside)


@triton.jit(do_not_specialize=["tokens"])
def choose_kernel(
    counts, members, gates, chosen_experts, partial_logits, bias, gate_scales, tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Picks each token's experts, and claims places in their lists with one atomic add for the whole tile."""
    rows, experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)
    exists = experts < EXPERTS
    inside = (rows < tokens) & exists[None, :]
    logits = tl.zeros([ROWS, LANES], tl.float32)
    if bias is not None:
        logits += tl.load(bias + experts, exists, other=0.0)[None, :]
    await_inputs(CHAINED)
    for split in tl.static_range(SPLITS):
        logits += tl.load(partial_logits + (rows * SPLITS + split) * EXPERTS + experts[None, :], inside, 0.0)
    # A row of padding may hold anything, and must still pick distinct experts that exist.
    logits = tl.where(exists[None, :], tl.where(tl.abs(logits) < 1e38, logits, 0.0), -float("inf"))
    # These integers order as the floats do, and a warp finds their maximum in one instruction.
    keys = logits.to(tl.int32, bitcast=True)
    keys ^= (keys >> 31) & 0x7FFFFFFF
    choices = tl.full([ROWS, LANES], -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = tl.where(keys == tl.max(keys, axis=1, keep_dims=True), experts[None, :], LANES)
        taken = experts[None, :] == tl.min(best, axis=1, keep_dims=True)
        choices, keys = tl.where(taken, choice, choices), tl.where(taken, -0x7FFFFFFF, keys)
    weights = tl.exp(logits - tl.max(logits, axis=1, keep_dims=True))
    total = tl.sum(tl.where(choices >= 0, weights, 0.0) if RENORMALIZE else weights, axis=1, keep_dims=True)
    if gate_scales is not None:
        weights *= tl.load(gate_scales + experts, exists, other=0.0)[None, :]
    chosen, assignments = inside & (choices >= 0), rows * TOP_K + choices
    tl.store(gates + assignments, weights / total, chosen)
    tl.store(chosen_experts + assignments, experts[None, :], chosen)
    visits = tl.sum(chosen.to(tl.int32), axis=0)
    if tl.num_programs(0) == 1:
        tl.store(counts + experts, visits, exists)
        before = tl.zeros([LANES], tl.int32)
    else:
        before = tl.atomic_add(counts + experts, visits, visits > 0, sem="relaxed")
    places = before[None, :] + tl.cumsum(chosen.to(tl.int32), axis=0) - 1
    tl.store(members + experts[None, :] * tokens + places, assignments, chosen)


@triton.jit
def weighted_sum_kernel(
    out, results, gates, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // PIECES).to(tl.int64)
    columns = tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    await_inputs(CHAINED)
    for choice in tl.static_range(TOP_K):
        assignment = token * TOP_K + choice
        result = tl.load(results + assignment * WIDTH + columns, columns < WIDTH, other=0.0)
        total += result.to(tl.float32) * tl.load(gates + assignment)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def route(
    x: torch.Tensor, router: Router, gate_up: ExpertWeights | None, tiles: RouterTiles
) -> tuple[Routes, torch.Tensor, torch.Tensor | None]:
    """The routes, and `x` as `gate_up` takes it, with its scales."""
    (tokens, depth), experts = x.shape, len(router.weight)
    share = triton.cdiv(depth, tiles.splits * GROUP.value) * GROUP.value
    splits = triton.cdiv(depth, share)
    logits = x.new_empty((tokens, splits, experts), dtype=torch.float32)
    routes = Routes(
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty((experts, tokens), dtype=torch.int32),
        x.new_empty((tokens, router.top_k), dtype=torch.float32),
        x.new_empty((tokens, router.top_k), dtype=torch.int32),
    )
    codes, scales, input_scales = None, None, gate_up and gate_up.input_scales
    if gate_up and gate_up.block_scales is not None:
        codes, scales = new_groups(x, tokens, depth)
    elif input_scales is not None:
        codes = torch.empty_like(x, dtype=FP8)
    grid = triton.cdiv(tokens, tiles.rows), splits, triton.cdiv(experts, tiles.columns) + (codes is not None)
    launch(router_kernel, grid)(
        logits, routes.counts, codes, scales, x, router.weight, input_scales, tokens,
        experts, depth, tiles.rows, tiles.columns, share, x.is_cuda,
        num_stages=tiles.stages, **chained(x.device),
    )  # fmt: skip
    lanes = triton.next_power_of_2(experts)
    choosers = min(tiles.choosers, MOST_LOGITS // lanes)
    launch(choose_kernel, (triton.cdiv(tokens, choosers),))(
        *routes, logits, router.bias, router.gate_scales, tokens, experts, router.top_k, router.renormalize,
        splits, choosers, lanes, num_warps=min(4, choosers), **chained(x.device),
    )  # fmt: skip
    return routes, x if codes is None else codes, scales


def weighted_sum(out: torch.Tensor, results: torch.Tensor, gates: torch.Tensor) -> None:
    """Adds up each token's rows of `results` in the order of its choices, so that every run rounds alike."""
    tokens, width = out.shape
    launch(weighted_sum_kernel, (tokens * triton.cdiv(width, SUM_BLOCK),))(
        out, results, gates, width, gates.shape[1], SUM_BLOCK, num_warps=2, **chained(out.device)
    )
