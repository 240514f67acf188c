"""The gated activation and quantization in one pass."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.kernels.common import await_inputs, chained, narrow, new_rows
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.weights.fp8 import FP8

BLOCK = 2048


@triton.jit
def gated(gate, up, GELU: tl.constexpr):
    """SiLU is `x * sigmoid(x)`, and GELU's tanh form is `x * sigmoid(cubic(x))`."""
    logit = gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate) if GELU else gate
    return gate * up * tl.fdiv(1.0, 1.0 + tl.exp2(logit * -1.4426950408889634))


@triton.jit
def swiglu_kernel(
    out,
    x,
    gate_gain,
    up_gain,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // PIECES).to(tl.int64)
    columns = tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(CHAINED)
    gate = tl.load(x + row * 2 * WIDTH + columns, inside).to(tl.float32) * gate_gain
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32) * up_gain
    tl.store(out + row * WIDTH + columns, narrow(gated(gate, up, GELU), out.dtype.element_ty), inside)


def swiglu(
    x: torch.Tensor, gains: tuple[float, ...], scale: float | None, gelu: bool = False
) -> torch.Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = new_rows(x, width, FP8 if scale else x.dtype)
    grid = (rows * triton.cdiv(width, BLOCK),)
    launch(swiglu_kernel, grid)(
        out, x, gains[0], gains[1] / (scale or 1), width, gelu, BLOCK, **chained(x.device)
    )
    return out
