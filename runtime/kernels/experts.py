"""A mixture of experts: route, multiply by gate and up, multiply by down, and sum."""

import torch

from llmctl.runtime.kernels.block_experts import block_experts
from llmctl.runtime.kernels.block_gemv import gated_gemv, gemv
from llmctl.runtime.kernels.expert_tiles import ExpertTiles, expert_tiles
from llmctl.runtime.kernels.group_scales import new_groups, quantize_groups
from llmctl.runtime.kernels.grouped_gemm import Activation, Rows, grouped_gemm
from llmctl.runtime.kernels.mxfp4_gemv import mxfp4_gemv
from llmctl.runtime.kernels.routing import Router, route, weighted_sum
from llmctl.runtime.weights.experts import Encoding, ExpertWeights
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_groups import GROUP


def experts(
    out: torch.Tensor,
    x: torch.Tensor,
    router: Router,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    tiles: ExpertTiles | None = None,
) -> None:
    """Its scratch memory grows with the step, so it comes from torch's caching allocator and not a workspace.

    That is safe in a CUDA graph, and lets the step's other activations use the same memory.
    """
    rows, width = len(x) * router.top_k, gate_up.weight.shape[2]
    tiles = tiles or expert_tiles(len(x), router.top_k, gate_up, down, x.dtype)
    if tiles.gemvs and gate_up.encoding == Encoding.MXFP4:
        routes, activated = route(x, router, None, tiles.router)[0], x.new_empty((rows, width))
        mxfp4_gemv(activated, x, gate_up, routes, tiles.gemvs[0], activation)
        mxfp4_gemv(out, activated, down, routes, tiles.gemvs[1])
        return
    if tiles.gemvs and activation == Activation():
        routes = route(x, router, None, tiles.router)[0]
        gemv(out, gated_gemv(x, gate_up, routes, tiles.gemvs[0]), down, routes, tiles.gemvs[1])
        return
    routes, codes, scales = route(x, router, gate_up, tiles.router)
    results = x.new_empty((rows, out.shape[1]))
    if tiles.blocks and not activation.limit:
        block_experts(results, Rows(codes, scales), gate_up, down, routes, tiles.blocks, activation.gelu)
        weighted_sum(out, results, routes.gates)
        return
    # A tile narrower than a group can't know the group's peak, and leaves quantizing to another kernel.
    quantize_later = down.block_scales is not None and tiles.gate_up.columns != GROUP
    if quantize_later:
        hidden = Rows(x.new_empty((rows, width), dtype=torch.float32))
    elif down.block_scales is not None:
        hidden = Rows(*new_groups(x, rows, width))
    else:
        dtype = x.dtype if down.input_scales is None else FP8
        hidden = Rows(x.new_empty((rows, width), dtype=dtype), down.input_scales)
    grouped_gemm(hidden, Rows(codes, scales), gate_up, routes, tiles.gate_up, activation)
    if quantize_later:
        hidden = Rows(*quantize_groups(hidden.values))
    grouped_gemm(Rows(results), hidden, down, routes, tiles.down)
    weighted_sum(out, results, routes.gates)
