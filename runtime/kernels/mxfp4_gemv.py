"""One token times its experts in MXFP4.

The grouped GEMM would have too few tiles to keep a GPU's memory busy. So here a program takes a few outputs,
and each of its warps a slice of the depth. In the second GEMV they also share out the experts, and sum them.
"""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.expert_tiles import GemvTiles
from llmctl.runtime.kernels.grouped_gemm import Activation, activate
from llmctl.runtime.kernels.int4 import prefetch
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.mxfp4 import widen
from llmctl.runtime.kernels.routing import Routes
from llmctl.runtime.weights.experts import ExpertWeights

STAGES = 3


@triton.jit
def mxfp4_gemv_kernel(
    out, x, weight, exponents, scales, bias, choices, gates,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr, LIMIT: tl.constexpr,
    COLUMNS: tl.constexpr, WARPS: tl.constexpr, SLICES: tl.constexpr,
    PTX: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Tiles are `[warps, columns, ...]`. A gated one holds the same columns of gate and of up."""
    PARTS: tl.constexpr = 2 if GATED else 1
    OUTPUTS: tl.constexpr = COLUMNS // PARTS
    SPANS: tl.constexpr = (DEPTH + 127) // 128
    warps, lanes = tl.arange(0, WARPS)[:, None, None], tl.arange(0, COLUMNS)[None, :, None]
    # A dot needs two rows, of which the second stays empty.
    words, rows = tl.arange(0, 32), tl.arange(0, 2)[None, None, :]
    choice, own_slice = tl.program_id(1) + warps // SLICES, warps % SLICES
    # The routes are final once the gated GEMV has started, so the other one can fetch its weights early.
    if GATED:
        await_inputs(CHAINED)
    matrix = tl.load(choices + choice, cache_modifier=".cg") * PARTS + lanes // OUTPUTS
    columns = tl.program_id(0) * OUTPUTS + lanes % OUTPUTS
    channels = matrix * WIDTH + columns
    weights, powers = weight + channels.to(tl.int64) * (SPANS * 32), exponents + matrix * (SPANS * WIDTH)
    if not GATED:
        if PTX:
            for pair in tl.static_range(0, SPANS, 2 * SLICES):
                prefetch(weights + tl.minimum(pair + 2 * own_slice, SPANS - 1) * 32)
        await_inputs(CHAINED)
        x += choice * DEPTH
    acc = tl.zeros([WARPS, COLUMNS, 2], tl.float32)
    for start in range(0, SPANS, SLICES):
        span = tl.minimum(start + own_slice, SPANS - 1)  # Beyond the last, the input is zero.
        packed = tl.load(weights + span * 32 + words[None, None, :], eviction_policy="evict_first")
        power = tl.load(powers + span * WIDTH + columns)
        for run in tl.static_range(4):
            depth = (start + own_slice) * 128 + 32 * run + words[None, :, None]
            a = tl.load(x + (rows * DEPTH + depth), (rows == 0) & (depth < DEPTH), other=0.0)
            acc = tl.dot(widen(packed, power, run, a.dtype, PTX), a, acc)
    acc *= tl.load(scales + channels)
    if bias is not None:
        acc += tl.load(bias + channels + 0 * rows, (own_slice == 0) & (rows == 0), other=0.0)
    if not GATED:
        acc *= tl.load(gates + choice)
    total = tl.sum(tl.sum(acc, axis=2), axis=0)
    if GATED:
        gate, up = tl.split(total.reshape(2, OUTPUTS).T)
        total = activate(gate, up, GELU, LIMIT)
    tl.store(out + tl.program_id(1) * WIDTH + tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), total)


def mxfp4_gemv(
    out: torch.Tensor,
    x: torch.Tensor,
    weights: ExpertWeights,
    routes: Routes,
    tiles: GemvTiles,
    activation: Activation = Activation(),  # noqa: B008  (It is immutable.)
) -> None:
    """Gate and up take one row to a row for each of the token's experts, and down takes those to one."""
    _, parts, width, _ = weights.weight.shape
    launch(mxfp4_gemv_kernel, (width * parts // tiles.columns, len(out)))(
        out, x, weights.weight, weights.exponents, weights.scales, weights.bias, routes.choices, routes.gates,
        width, x.shape[1], parts == 2, *activation, tiles.columns, tiles.warps, tiles.warps // len(x),
        x.is_cuda, num_warps=tiles.warps, num_stages=STAGES, **chained(x.device),
    )  # fmt: skip
