"""Rounding to FP8 under a known scale, for an input that another GEMM also reads unrounded."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow, new_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.weights.fp8 import FP8

BLOCK = 2048


@triton.jit
def quantize_kernel(out, x, size, inverse_scale, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    values = tl.load(x + at, at < size).to(tl.float32) * inverse_scale
    tl.store(out + at, narrow(values, out.dtype.element_ty), at < size)


def quantize(x: torch.Tensor, scale: float) -> torch.Tensor:
    out, size = new_rows(x, x.shape[1], FP8), x.numel()
    launch(quantize_kernel, (triton.cdiv(size, BLOCK),))(out, x, size, 1 / scale, BLOCK, **chained(x.device))
    return out
