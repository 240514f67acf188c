"""A warpgroup's rows on their way in, through their norm and RoPE, and on their way out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from llmctl.runtime.kernels.common import gate_heads, narrow
from llmctl.runtime.kernels.hopper_prefill.tasks import ROWS, query_offsets


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _memory_layout(columns):
    """A thread has the rows that it has of a product, but eight neighbours at a time."""
    return gl.DotOperandLayout(0, product_layout(columns), 8)


@gluon.jit
def indices(HALF: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _rotate(q, angles, C):
    """The values that RoPE leaves alone pair up among themselves, with an angle of 0."""
    layout: gl.constexpr = _memory_layout(C.DIMS)
    TURNED: gl.constexpr = C.ROTATED // 2
    pairs = gl.arange(0, C.DIMS // 2, gl.SliceLayout(0, layout))[None, :]
    cos = gl.load(angles + pairs, pairs < TURNED, other=1.0)
    sin = gl.load(angles + pairs + TURNED, pairs < TURNED, other=0.0)
    low, high = gl.split(q.reshape([ROWS, C.DIMS // C.ROTATED, 2, TURNED]).permute(0, 1, 3, 2))
    low = gl.convert_layout(low.reshape([ROWS, C.DIMS // 2]), layout)
    high = gl.convert_layout(high.reshape([ROWS, C.DIMS // 2]), layout)
    q = gl.join(low * cos - high * sin, high * cos + low * sin)
    q = q.reshape([ROWS, C.DIMS // C.ROTATED, TURNED, 2]).permute(0, 1, 3, 2)
    return gl.convert_layout(q.reshape([ROWS, C.DIMS]), layout)


@gluon.jit
def load_queries(queries, source, first, count, position, kv_head, HALF: gl.constexpr, C):
    """Puts them in shared memory, and returns what each row there is a multiple of.

    Split, a query is an FP8 vector plus a second for what that rounded off. Together they are as exact as
    bfloat16, and their two products take as long as one of 16 bits.
    """
    qkv, rope, qk_norm, q_gain, eps = source
    rows, dims = indices(HALF, C.DIMS, _memory_layout(C.DIMS))
    q = gl.load(qkv + query_offsets(first, rows, kv_head, C) + dims, rows < count * C.GROUP, other=0.0)
    q = q.to(gl.float32) * q_gain
    if C.NORMED:
        q *= gl.rsqrt(gl.sum(q * q, axis=1) / C.DIMS + eps)[:, None] * gl.load(qk_norm + dims)
    q = _rotate(q, rope + (position + gl.minimum(rows // C.GROUP, count - 1)) * C.ROTATED, C)
    unit = gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, _memory_layout(C.DIMS)))
    if C.SPLIT:
        unit = gl.maximum(gl.max(gl.abs(q), axis=1), 1e-20) * (1 / 256)
        q *= (1 / unit)[:, None]
    rounded = q.to(queries.dtype)
    queries.index(HALF).store(rounded)
    if C.SPLIT:
        queries.index(2 + HALF).store((q - rounded.to(gl.float32)).to(queries.dtype))
    fence_async_shared()
    return gl.convert_layout(unit, gl.SliceLayout(1, product_layout(C.KEYS)))


@gluon.jit
def store_outputs(out, result, qkv, gate_gain, first, count, kv_head, HALF: gl.constexpr, C):
    if C.QUERY > C.DIMS:
        rows, dims = indices(HALF, C.DIMS, product_layout(C.DIMS))
        queries = qkv + query_offsets(first, rows, kv_head, C) + dims
        result = gate_heads(result, queries, rows < count * C.GROUP, gate_gain, C.DIMS)
    result = gl.convert_layout(narrow(result, out.dtype.element_ty), _memory_layout(C.DIMS))
    rows, dims = indices(HALF, C.DIMS, _memory_layout(C.DIMS))
    heads = (first + rows // C.GROUP).to(gl.int64) * C.HEADS + kv_head * C.GROUP + rows % C.GROUP
    gl.store(out + heads * C.DIMS + dims, result, rows < count * C.GROUP)
