"""GEMMs with FP8 weights in blocks on a GPU: by cuBLASLt, or by the experts' kernels with a single expert."""

import torch

from llmctl.runtime.kernels.block_gemv import gemv
from llmctl.runtime.kernels.expert_tiles import dense_tiles, gemv_tiles, is_for_cublas
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.group_scales import quantize_groups
from llmctl.runtime.kernels.grouped_gemm import Rows, grouped_gemm
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding, ExpertWeights


class BlockGemm(GpuGemm[BlockLinear]):
    def plain(self, x: torch.Tensor, linear: BlockLinear) -> torch.Tensor:
        if is_for_cublas(len(x), linear) and x.dtype == torch.bfloat16:
            codes, scales = quantize_groups(x, for_cublas=True)
            y = torch._scaled_mm(codes, linear.weight.T, scales, linear.scales.T, out_dtype=x.dtype)
            return y[: len(x)]
        weight, out = linear.weight[None, None], x.new_empty((len(x), linear.width))
        weights = ExpertWeights(Encoding.FP8_BLOCKS, weight, block_scales=linear.scales, bias=linear.bias)
        if len(x) == 1 and (tiles := gemv_tiles(weights)):
            gemv(out, x, weights, None, tiles)
        else:
            grouped_gemm(Rows(out), Rows(*quantize_groups(x)), weights, None, dense_tiles(len(x), weights))
        return out
