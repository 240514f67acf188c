"""One output tile of a GEMM, for each encoding of the weights that experts may have."""

import triton
import triton.language as tl

from llmctl.runtime.kernels.group_scales import GROUP
from llmctl.runtime.kernels.mxfp4 import load_span
from llmctl.runtime.kernels.widening import load_packed


@triton.jit
def _dot(a, w, acc, SWAP: tl.constexpr):
    if SWAP:  # noqa: SIM108  (The two results differ in shape.)
        acc = tl.dot(w, a.T, acc, input_precision="ieee")
    else:
        acc = tl.dot(a, w.T, acc, input_precision="ieee")
    return acc


@triton.jit
def _accumulate(
    acc, a, row_scales, weight, block_scales, exponents, groups, matrix, column, columns, at,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
    SWAP: tl.constexpr, TMA: tl.constexpr, PTX: tl.constexpr,
    GROUPS: tl.constexpr, NVFP4: tl.constexpr,
):  # fmt: skip
    """Adds `a` times one matrix's weights from input `at` on."""
    if exponents is not None:
        w = load_span(weight, exponents, matrix, columns, at, WIDTH, DEPTH, a.dtype, PTX)
    elif groups is not None:
        w = load_packed(weight, groups, matrix, columns, at, WIDTH, DEPTH, GROUPS, NVFP4, a.dtype, PTX)
    elif TMA:
        w = weight.load([matrix * WIDTH + column, at])
    else:
        depth = at + tl.arange(0, a.shape[1])[None, :]
        places = weight + matrix.to(tl.int64) * (WIDTH * DEPTH) + (columns[:, None] * DEPTH + depth)
        w = tl.load(places, depth < DEPTH, other=0.0) if RAGGED else tl.load(places)
    if block_scales is None:
        acc = _dot(a, w, acc, SWAP)
    else:
        blocks = block_scales + (matrix * tl.cdiv(WIDTH, GROUP) + column // GROUP) * tl.cdiv(DEPTH, GROUP)
        scales = row_scales * tl.load(blocks + at // GROUP, at < DEPTH, other=1.0)
        acc += _dot(a, w, None, SWAP) * (scales[None, :] if SWAP else scales[:, None])
    return acc


@triton.jit
def multiply(
    x, x_scales, rows, live, weight, block_scales, exponents, groups, matrix, column, columns,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    STEP: tl.constexpr, SWAP: tl.constexpr, TMA: tl.constexpr, PTX: tl.constexpr,
    GROUPS: tl.constexpr, NVFP4: tl.constexpr,
):  # fmt: skip
    """These rows of `x` times these columns of one matrix, and if `GATED` of the next matrix too.

    With `SWAP` the weights are the dot's left operand. That lets a tile have as few as 16 rows, and is the
    only side on which tensor cores take weights that were widened in registers.
    """
    SIZE: tl.constexpr = STEP if block_scales is None else GROUP
    RAGGED: tl.constexpr = DEPTH % STEP != 0
    if SWAP:
        first = tl.zeros([columns.shape[0], rows.shape[0]], tl.float32)
    else:
        first = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    second = first
    for start in range(0, DEPTH, STEP):
        for offset in tl.static_range(0, STEP, SIZE):
            at = start + offset
            depth = at + tl.arange(0, SIZE)[None, :]
            inside = live[:, None] & (depth < DEPTH) if RAGGED else live[:, None]
            a = tl.load(x + rows[:, None] * DEPTH + depth, inside, other=0.0)
            row_scales = None
            if block_scales is not None:
                starts = x_scales + rows * tl.cdiv(DEPTH, GROUP)
                row_scales = tl.load(starts + at // GROUP, live & (at < DEPTH), other=1.0)
            first = _accumulate(
                first, a, row_scales, weight, block_scales, exponents, groups, matrix,
                column, columns, at, WIDTH, DEPTH, RAGGED, SWAP, TMA, PTX, GROUPS, NVFP4,
            )  # fmt: skip
            if GATED:
                second = _accumulate(
                    second, a, row_scales, weight, block_scales, exponents, groups, matrix + 1,
                    column, columns, at, WIDTH, DEPTH, RAGGED, SWAP, TMA, PTX, GROUPS, NVFP4,
                )  # fmt: skip
    if SWAP:
        first, second = first.T, second.T
    return first, second
