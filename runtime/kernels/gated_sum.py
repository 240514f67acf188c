"""`x + sigmoid(gate) * y` in one pass, with one gate for each row."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained
from llmctl.runtime.kernels.launching import launch

BLOCK = 2048


@triton.jit
def gated_sum_kernel(out, x, y, gates, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    await_inputs(CHAINED)
    gate = tl.sigmoid(tl.load(gates + row).to(tl.float32))
    total = tl.load(x + at, inside).to(tl.float32) + gate * tl.load(y + at, inside).to(tl.float32)
    tl.store(out + at, total, inside)


def gated_sum(out: torch.Tensor, x: torch.Tensor, y: torch.Tensor, gates: torch.Tensor) -> None:
    rows, width = x.shape
    launch(gated_sum_kernel, (rows, triton.cdiv(width, BLOCK)))(
        out, x, y, gates, width, BLOCK, **chained(x.device)
    )
