"""A GEMM whose depth is split leaves its result in float32 shares, which are added in order."""

import torch
import triton
import triton.language as tl

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.common import chained, release_then_await
from llmctl.runtime.kernels.launching import launch

BLOCK = 1024


@triton.jit
def load_sum(shares, inside, size, SHARES: tl.constexpr):
    total = tl.load(shares, inside, other=0.0)
    for share in tl.static_range(1, SHARES):
        total += tl.load(shares + share * size, inside, other=0.0)
    return total


@triton.jit
def sum_shares_kernel(out, shares, size, SHARES: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    release_then_await(CHAINED)
    tl.store(out + at, load_sum(shares + at, at < size, size, SHARES), at < size)


def share_of(depth: int, step: int, most: int, places: int, tiles: int) -> int:
    """A program's whole steps of the depth. It is split at `most` so often, while `places` stay free."""
    return cdiv(depth, max(1, min(most, places // tiles)) * step) * step


def summed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The sum of `[shares, rows, width]`. A matrix is whole already."""
    if x.dim() != 3:
        return x
    out = x.new_empty(x.shape[1:], dtype=dtype)
    size = out.numel()
    launch(sum_shares_kernel, (cdiv(size, BLOCK),))(out, x, size, len(x), BLOCK, **chained(x.device))
    return out
