"""From shared memory to the operands of the tensor cores. Each warp has a tile of its own.

Keys and values are the left operands, so eight query heads fill the right one. They travel as 32-bit words,
and a thread widens the words that it reads. That shuffles a head's dimensions: the queries are shuffled to
match, and the sums are put back in order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(8)
"""The most query heads that share a KV head."""

_WIDEN = """
    .reg .b16 a, b, c, d;
    mov.b32 {a, b}, low;
    mov.b32 {c, d}, high;
    cvt.rn.f16x2.e4m3x2 $0, a;
    cvt.rn.f16x2.e4m3x2 $1, b;
    cvt.rn.f16x2.e4m3x2 $2, c;
    cvt.rn.f16x2.e4m3x2 $3, d;
}"""
FP8_IN_TURN = gl.constexpr("{ .reg .b32 low, high; mov.b32 low, $4; mov.b32 high, $5;" + _WIDEN)
FP8_ZIPPED = gl.constexpr(
    "{ .reg .b32 low, high; prmt.b32 low, $4, $5, 0x5140; prmt.b32 high, $4, $5, 0x7362;" + _WIDEN
)
IN_TURN = gl.constexpr("{ .reg .b32 high; mov.b32 high, $3; mov.b32 $0, $2; mov.b32 $1, high; }")
ZIPPED = gl.constexpr(
    "{ .reg .b32 high; prmt.b32 high, $2, $3, 0x7632; prmt.b32 $0, $2, $3, 0x5410; mov.b32 $1, high; }"
)


@gluon.constexpr_function
def product_layout(warps):
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _value_layout(warps, keys, words):
    """A thread reads a run of words from each of two neighbouring keys, as a product pairs them."""

    def powers(low, high):
        return [1 << bit for bit in range(low.bit_length() - 1, high.bit_length() - 1)]

    run = min(4, words // 8)
    registers = [[0, 0, word] for word in powers(1, run) + powers(8 * run, words)]
    registers += [[0, key, 0] for key in powers(1, 2) + powers(8, keys)]
    lanes = [[0, key, 0] for key in powers(2, 8)] + [[0, 0, word] for word in powers(run, 8 * run)]
    across = [[warp, 0, 0] for warp in powers(1, warps)]
    return gl.DistributedLinearLayout(registers, lanes, across, [], [warps, keys, words])


@gluon.jit
def read_words(keys, values, C):
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [C.WARPS, 1, 1], [2, 1, 0])
    return keys.load(layout), values.load(_value_layout(C.WARPS, C.KEYS, C.DIMS // C.PACKED))


@gluon.constexpr_function
def _times(dtype, count):
    return [dtype] * count


@gluon.jit
def _unpack(words, dtype: gl.constexpr, ZIP: gl.constexpr, C):
    """Takes a thread's words two at a time, and adds axes for the pairs of 16-bit values in them."""
    if C.PACKED == 4:
        code: gl.constexpr = FP8_ZIPPED if ZIP else FP8_IN_TURN
        a, b, c, d = gl.inline_asm_elementwise(code, "=r,=r,=r,=r,r,r", [words], _times(dtype, 4), True, 2)
        pairs = gl.join(gl.join(a, c), gl.join(b, d))
    else:
        a, b = gl.inline_asm_elementwise(
            ZIPPED if ZIP else IN_TURN, "=r,=r,r,r", [words], _times(dtype, 2), True, 2
        )
        pairs = gl.join(a, b)
    return pairs


@gluon.jit
def as_keys(words, dtype: gl.constexpr, C):
    k = _unpack(words, dtype, False, C)
    k = k.reshape([C.WARPS, C.KEYS, C.DIMS // (16 * C.PACKED), 4, 2, 2, C.PACKED])
    k = k.permute(0, 1, 2, 4, 6, 3, 5).reshape([C.WARPS, C.KEYS, C.DIMS])
    return gl.convert_layout(k, gl.DotOperandLayout(0, product_layout(C.WARPS), 2), assert_trivial=True)


@gluon.jit
def as_queries(q, C):
    right: gl.constexpr = gl.DotOperandLayout(1, product_layout(C.WARPS), 2)
    q = q.reshape([ROWS, C.DIMS // (16 * C.PACKED), 4, 2 * C.PACKED, 2]).permute(0, 1, 3, 2, 4)
    swizzled: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    shared = gl.allocate_shared_memory(q.dtype, [ROWS, C.DIMS], swizzled, q.reshape([ROWS, C.DIMS]))
    q = shared.permute((1, 0)).load(gl.SliceLayout(0, right))
    return gl.broadcast(q[None, :, :], gl.zeros([C.WARPS, C.DIMS, ROWS], q.dtype, right))[0]


@gluon.jit
def as_values(words, dtype: gl.constexpr, C):
    RUN: gl.constexpr = min(4 * C.PACKED, C.DIMS // 8)
    paired: gl.constexpr = gl.BlockedLayout([1, 2, RUN // C.PACKED], [1, 4, 8], [C.WARPS, 1, 1], [1, 2, 0])
    v = _unpack(gl.convert_layout(words, paired, assert_trivial=True), dtype, True, C)
    v = v.reshape([C.WARPS, C.KEYS, C.DIMS // (8 * RUN), 8, RUN]).permute(0, 2, 4, 3, 1)
    v = v.reshape([C.WARPS, C.DIMS, C.KEYS])
    return gl.convert_layout(v, gl.DotOperandLayout(0, product_layout(C.WARPS), 2), assert_trivial=True)


@gluon.jit
def in_order(acc, C):
    RUN: gl.constexpr = min(4 * C.PACKED, C.DIMS // 8)
    acc = acc.reshape([C.WARPS, C.DIMS // (8 * RUN), RUN, 8, ROWS]).permute(0, 4, 1, 3, 2)
    return acc.reshape([C.WARPS, ROWS, C.DIMS])
