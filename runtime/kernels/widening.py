"""Widening INT4 and NVFP4 weights in registers. `runtime/weights/spans.py` describes how the codes lie.

Triton's interpreter can't run PTX, so each form is also written in Triton.
"""

import torch
import triton
import triton.language as tl


def _int4_ptx(kind: str, base: int, one: int) -> str:
    """From two words ($1), their groups ($2, $3) and a shift ($4) to a pair of weights.

    `base` is the float whose last place is worth 1, so a code written into its low bits is added to it. The
    assembler computes what depends only on the group once, which leaves four instructions a pair.
    """
    lines = [
        ".reg .b32 scale, zero, one, nothing, base, code;",
        f"mov.b32 base, {base * 0x10001};",
        f"mov.b32 one, {one * 0x10001};",
        "mov.b32 nothing, 0x80008000;",  # Minus zero, which is also the sign bits.
        "prmt.b32 scale, $2, $3, 0x5410;",
        "prmt.b32 zero, $2, $3, 0x7632;",
        f"fma.rn.{kind} zero, zero, one, base;",
        "xor.b32 zero, zero, nothing;",
        "shr.u32 code, $1, $4;",
        "lop3.b32 code, code, 0x000f000f, base, 0xea;",  # (code & mask) | base
        f"fma.rn.{kind} code, code, one, zero;",
        f"fma.rn.{kind} $0, code, scale, nothing;",
    ]
    return "{" + "\n".join(lines) + "}"


def _symmetric_ptx() -> str:
    """As `_int4_ptx`, for bfloat16 and zero points of 8. It gives the same weights over 2**16, sooner.

    A code in either half of the low byte reads as itself times a tiny power of two, since subnormal numbers
    and the first normal ones are evenly spaced. So one shift serves two runs, and one rounding multiply-add
    makes the weight: 2.25 instructions a pair.
    """
    lines = [
        ".reg .b32 scale, slope, offset, nothing, low, high, code;",
        "mov.b32 nothing, 0x80008000;",
        "and.b32 low, $4, 4;",
        "and.b32 high, $4, 8;",
        "prmt.b32 scale, $2, $3, 0x5410;",
        "mad.lo.s32 slope, low, -0x00800080, 0x7a007a00;",  # 2**(117 - low)
        "fma.rn.bf16x2 slope, scale, slope, nothing;",
        "mov.b32 offset, 0xb900b900;",  # -8 / 2**16
        "fma.rn.bf16x2 offset, scale, offset, nothing;",
        "shl.b32 low, 0x000f000f, low;",
        "shr.u32 code, $1, high;",
        "and.b32 code, code, low;",
        "fma.rn.bf16x2 $0, code, slope, offset;",
    ]
    return "{" + "\n".join(lines) + "}"


def _nvfp4_ptx(run: int) -> str:
    """From two words ($1) and their runs' scales ($2, $3) to a pair of bfloat16 weights.

    One integer multiplication copies a code's magnitude to bits 6 to 8, and its sign to bit 15.
    """
    shift = 4 * (run % 2)
    lines = [
        ".reg .b32 scale, code, nothing, top;",
        "mov.b32 nothing, 0x80008000;",
        "mov.b32 top, 0x70007000;",
        f"prmt.b32 scale, $2, $3, {run | (4 + run) << 8};",
        "shl.b32 scale, scale, 4;",
        "lop3.b32 scale, scale, 0x0ff00ff0, top, 0xea;",
        f"shr.u32 code, $1, {8 * (run // 2)};",
        f"and.b32 code, code, {0x000F000F << shift};",
        f"mul.lo.u32 code, code, {0x1040 >> shift};",
        "and.b32 code, code, 0x81c081c0;",
        "fma.rn.bf16x2 $0, code, scale, nothing;",
    ]
    return "{" + "\n".join(lines) + "}"


INT4_BFLOAT16 = tl.constexpr(_int4_ptx("bf16x2", 0x4300, 0x3F80))
INT4_FLOAT16 = tl.constexpr(_int4_ptx("f16x2", 0x6400, 0x3C00))
NVFP4_0, NVFP4_1, NVFP4_2, NVFP4_3 = (tl.constexpr(_nvfp4_ptx(run)) for run in range(4))


def int4_widening(dtype: torch.dtype, symmetric: bool) -> tuple[str, float]:
    """The quickest PTX for such weights, and by how much its results are too small."""
    if dtype == torch.bfloat16 and symmetric:
        return _symmetric_ptx(), 2.0**16
    return (INT4_BFLOAT16 if dtype == torch.bfloat16 else INT4_FLOAT16).value, 1.0


@triton.jit
def _widen_int4(words, groups, RUN: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    operands = words, groups, tl.full(words.shape, 4 * RUN, tl.int32)
    if dtype == tl.float32:
        scale = groups.to(tl.int32).to(dtype, bitcast=True)
        zero = (groups >> 32).to(tl.int32).to(dtype, bitcast=True)
        weights = (((words >> 4 * RUN) & 15).to(dtype) - zero) * scale
    elif PTX and dtype == tl.bfloat16:
        weights = tl.inline_asm_elementwise(INT4_BFLOAT16, "=r,r,r,r,r,r", operands, tl.bfloat16, True, 2)
    elif PTX:
        weights = tl.inline_asm_elementwise(INT4_FLOAT16, "=r,r,r,r,r,r", operands, tl.float16, True, 2)
    else:
        scale = groups.to(tl.int16).to(dtype, bitcast=True)
        zero = (groups >> 16).to(tl.int16).to(dtype, bitcast=True)
        weights = (((words >> 4 * RUN) & 15).to(dtype) - zero) * scale
    return weights


@triton.jit
def _widen_nvfp4(words, groups, RUN: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    # Choosing the half by `tl.arange` would send the widened weights through shared memory.
    halves = tl.expand_dims(tl.join(groups.to(tl.int32), (groups >> 32).to(tl.int32)), -1)
    scales = tl.broadcast(halves, tl.zeros([16], tl.int32))[0].reshape(words.shape)
    if PTX and dtype == tl.bfloat16:
        CODE: tl.constexpr = (
            NVFP4_0 if RUN == 0 else NVFP4_1 if RUN == 1 else NVFP4_2 if RUN == 2 else NVFP4_3
        )
        weights = tl.inline_asm_elementwise(CODE, "=r,r,r,r", (words, scales), tl.bfloat16, True, 2)
    else:
        codes = words.to(tl.int32) >> 4 * RUN
        tiny = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True)
        weights = (tiny * ((scales >> 8 * RUN & 255) << 20 | 0x70000000).to(tl.float32, bitcast=True)).to(
            dtype
        )
    return weights


@triton.jit
def widen(words, groups, RUN: tl.constexpr, NVFP4: tl.constexpr, dtype: tl.constexpr, PTX: tl.constexpr):
    """The weights of one of a span's four runs, from its 32 words and one integer for each output.

    For INT4 that integer is the run's scale and zero, in `dtype`. For NVFP4 it is the span's eight scales.
    """
    if NVFP4:
        weights = _widen_nvfp4(words, groups, RUN, dtype, PTX)
    else:
        weights = _widen_int4(words, groups, RUN, dtype, PTX)
    return weights


@triton.jit
def load_packed(
    weight, groups, matrix, columns, at,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, GROUPS: tl.constexpr, NVFP4: tl.constexpr,
    dtype: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """The `[columns, 128]` weights of one matrix from input `at` on. A span has `GROUPS` groups."""
    SPANS: tl.constexpr = (DEPTH + 127) // 128
    starts = weight + matrix.to(tl.int64) * (WIDTH * SPANS * 32) + columns[:, None] * (SPANS * 32)
    words = tl.load(starts + at // 128 * 32 + tl.arange(0, 32)[None, :])
    places = groups + (matrix * SPANS + at // 128) * (GROUPS * WIDTH) + columns[:, None]
    first = tl.load(places)
    second = tl.load(places + WIDTH) if GROUPS == 4 else first
    third = tl.load(places + GROUPS // 2 * WIDTH) if GROUPS > 1 else first
    fourth = tl.load(places + 3 * WIDTH) if GROUPS == 4 else third
    even = tl.join(widen(words, first, 0, NVFP4, dtype, PTX), widen(words, third, 2, NVFP4, dtype, PTX))
    odd = tl.join(widen(words, second, 1, NVFP4, dtype, PTX), widen(words, fourth, 3, NVFP4, dtype, PTX))
    return tl.join(even, odd).permute(0, 2, 3, 1).reshape(columns.shape[0], 128)
