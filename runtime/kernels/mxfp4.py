"""Widening MXFP4 weights in registers. `runtime/weights/mxfp4.py` describes the layout."""

import triton
import triton.language as tl


def _widening(run: int) -> str:
    """PTX from two words ($1) and their exponents ($2, $3) to a pair of bfloat16 weights.

    One integer multiplication makes two copies of a code: one with its magnitude at bits 6 to 8, and one with
    its sign at bit 15. The assembler computes the scale once for all the pairs of a row.
    """
    shift = 4 * (run % 2)
    lines = [
        ".reg .b32 scale, code, nothing;",
        "mov.b32 nothing, 0x80008000;",  # Minus zero.
        f"prmt.b32 scale, $2, $3, {run | (4 + run) << 8};",
        "and.b32 scale, scale, 0x00ff00ff;",
        "shl.b32 scale, scale, 7;",
        f"shr.u32 code, $1, {8 * (run // 2)};",
        f"and.b32 code, code, {0x000F000F << shift};",
        f"mul.lo.u32 code, code, {0x1040 >> shift};",
        "and.b32 code, code, 0x81c081c0;",
        "fma.rn.bf16x2 $0, code, scale, nothing;",
    ]
    return "{" + "\n".join(lines) + "}"


RUN_0, RUN_1, RUN_2, RUN_3 = (tl.constexpr(_widening(run)) for run in range(4))


@triton.jit
def widen(words, exponents, RUN: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    """The weights of one of a span's four runs, relative to their row's largest scale."""
    if PTX and dtype == tl.bfloat16:
        CODE: tl.constexpr = RUN_0 if RUN == 0 else RUN_1 if RUN == 1 else RUN_2 if RUN == 2 else RUN_3
        weights = tl.inline_asm_elementwise(CODE, "=r,r,r,r", (words, exponents), tl.bfloat16, True, 2)
    else:
        codes = words.to(tl.int32) >> 4 * RUN
        tiny = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True)
        weights = (tiny * ((exponents >> 8 * RUN & 255) << 23).to(tl.float32, bitcast=True)).to(dtype)
    return weights


@triton.jit
def load_span(
    weight, exponents, matrix, columns, at,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """The `[columns, 128]` weights of one matrix from input `at` on."""
    SPANS: tl.constexpr = (DEPTH + 127) // 128
    starts = weight + matrix.to(tl.int64) * (WIDTH * SPANS * 32) + columns[:, None] * (SPANS * 32)
    words = tl.load(starts + at // 128 * 32 + tl.arange(0, 32)[None, :])
    powers = tl.load(exponents + (matrix * SPANS + at // 128) * WIDTH + columns[:, None])
    even = tl.join(widen(words, powers, 0, dtype, PTX), widen(words, powers, 2, dtype, PTX))
    odd = tl.join(widen(words, powers, 1, dtype, PTX), widen(words, powers, 3, dtype, PTX))
    return tl.join(even, odd).permute(0, 2, 3, 1).reshape(columns.shape[0], 128)
