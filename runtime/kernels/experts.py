"""A mixture of experts: route, multiply by gate and up, multiply by down, and sum."""

import torch

from llmctl.runtime.kernels.expert_tiles import ExpertTiles, expert_tiles
from llmctl.runtime.kernels.group_scales import new_groups, quantize_groups
from llmctl.runtime.kernels.grouped_gemm import Activation, Rows, grouped_gemm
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
    """Scratch memory comes from torch's allocator, so it is shared with the step's other activations."""
    rows, width = len(x) * router.top_k, gate_up.weight.shape[2]
    tiles = tiles or expert_tiles(len(x), router.top_k, gate_up, x.dtype)
    routes, *inputs = route(x, router, gate_up, tiles.router)
    # A tile narrower than a group can't know the group's peak, and leaves quantizing to another kernel.
    quantize_later = down.encoding == Encoding.FP8_BLOCKS and tiles.gate_up.columns != GROUP
    if quantize_later:
        hidden = Rows(x.new_empty((rows, width), dtype=torch.float32))
    elif down.encoding == Encoding.FP8_BLOCKS:
        hidden = Rows(*new_groups(x, rows, width))
    else:
        dtype = FP8 if down.encoding == Encoding.FP8 else x.dtype
        hidden = Rows(x.new_empty((rows, width), dtype=dtype), down.input_scales)
    grouped_gemm(hidden, Rows(*inputs), gate_up, routes, tiles.gate_up, activation)
    if quantize_later:
        hidden = Rows(*quantize_groups(hidden.values))
    results = x.new_empty((rows, out.shape[1]))
    grouped_gemm(Rows(results), hidden, down, routes, tiles.down)
    weighted_sum(out, results, routes.gates)
