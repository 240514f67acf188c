"""Rounding each token to FP8 by its own peak, in one pass."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.weights.activations import LEAST_PEAK
from llmctl.runtime.weights.fp8 import FP8


@triton.jit
def quantize_tokens_kernel(
    out, scales, x, least, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), least) / 448.0
    tl.store(scales + row, scale)
    tl.store(out + row * WIDTH + columns, narrow(values / scale, out.dtype.element_ty), columns < WIDTH)


def quantize_tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = x.shape
    out, scales = torch.empty_like(x, dtype=FP8), x.new_empty((rows, 1), dtype=torch.float32)
    block = triton.next_power_of_2(width)
    launch(quantize_tokens_kernel, (rows,))(
        out, scales, x, LEAST_PEAK, width, block, num_warps=min(16, max(1, block // 512)), **chained(x.device)
    )
    return out, scales
