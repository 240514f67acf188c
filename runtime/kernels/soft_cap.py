"""`cap * tanh(x / cap)` in one pass, in place."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.launching import launch

BLOCK = 2048


@triton.jit
def soft_cap_kernel(x, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    await_inputs(CHAINED)
    tanh = 2 * tl.sigmoid(tl.load(at, inside).to(tl.float32) * (2 / cap)) - 1
    tl.store(at, cap * tanh, inside)


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    (rows, width), x = x.shape, x.contiguous()
    launch(soft_cap_kernel, (rows, triton.cdiv(width, BLOCK)))(x, cap, width, BLOCK, **chained(x.device))
    return x
