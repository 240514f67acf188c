"""The step's own rows: their norms and RoPE, and softmaxes over whole heads, which the warps share out."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from llmctl.runtime.kernels.common import narrow
from llmctl.runtime.kernels.hopper_decode.operands import ROWS


@gluon.constexpr_function
def parts_layout(warps, dims):
    """For `[parts, heads, dims]`. A thread has all parts of its values."""
    return gl.BlockedLayout([1, 1, dims // 32], [1, 1, 32], [1, warps, 1], [2, 1, 0])


@gluon.jit
def indices(C):
    layout: gl.constexpr = gl.SliceLayout(0, parts_layout(C.WARPS, C.DIMS))
    return gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, C.DIMS, gl.SliceLayout(0, layout))[
        None, :
    ]


@gluon.jit
def _partners(dims, C):
    """With which value RoPE mixes each."""
    HALF: gl.constexpr = C.ROTATED // 2
    return gl.max_contiguous(gl.multiple_of(dims ^ HALF, [1, HALF]), [1, HALF])


@gluon.jit
def angles_at(rope, position, C):
    """The values that RoPE leaves alone have an angle of 0."""
    _rows, dims = indices(C)
    HALF: gl.constexpr = C.ROTATED // 2
    angles = rope + position * C.ROTATED + dims % HALF
    cos, sin = (
        gl.load(angles, dims < C.ROTATED, other=1.0),
        gl.load(angles + HALF, dims < C.ROTATED, other=0.0),
    )
    return cos, gl.where(dims < HALF, -sin, sin)


@gluon.jit
def load_head(start, C):
    _rows, dims = indices(C)
    return gl.load(start + dims), gl.load(start + _partners(dims, C))


@gluon.jit
def rotate(head, gain, angles, qk_norm, eps, NORM_ROW: gl.constexpr, C):
    own, partner = head[0].to(gl.float32) * gain, head[1].to(gl.float32) * gain
    if qk_norm is not None:
        factor = gl.rsqrt(gl.sum(own * own, axis=1) / C.DIMS + eps)[:, None]
        weights = load_head(qk_norm + NORM_ROW * C.DIMS, C)
        own, partner = own * factor * weights[0], partner * factor * weights[1]
    return own * angles[0] + partner * angles[1]


@gluon.jit
def load_entry(qkv, row, kv_head, C):
    _rows, dims = indices(C)
    key = qkv + row * (C.HEADS * C.QUERY + 2 * C.KV_HEADS * C.DIMS) + C.HEADS * C.QUERY + kv_head * C.DIMS
    return load_head(key, C), gl.load(key + C.KV_HEADS * C.DIMS + dims)


@gluon.jit
def as_cached(entry, angles, qk_norm, factors, dtype: gl.constexpr, C):
    k_gain, inverse_k_scale, v_factor, eps = factors
    k = rotate(entry[0], k_gain, angles, qk_norm, eps, 1, C) * inverse_k_scale
    return narrow(k, dtype), narrow(entry[1].to(gl.float32) * v_factor, dtype)


@gluon.jit
def add_key(softmax, q, k, v, counts, score_scale):
    """A softmax is each head's peak, total and weighted values."""
    peak, total, acc = softmax
    score = gl.sum(q.to(gl.float32) * k.to(gl.float32), axis=1) * score_scale
    score = gl.where(counts, score, float("-inf"))
    new_peak = gl.maximum(peak, score)
    weight, decay = gl.exp2(score - new_peak), gl.exp2(peak - new_peak)
    return new_peak, total * decay + weight, acc * decay[:, None] + weight[:, None] * v.to(gl.float32)


@gluon.jit
def add_parts(softmax, peaks, totals, accs, C):
    """Joins the softmaxes that lie along the first axis to this one."""
    peak, total, acc = softmax
    layout: gl.constexpr = parts_layout(C.WARPS, C.DIMS)
    by_row: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, layout))
    new_peak = gl.maximum(peak, gl.convert_layout(gl.max(peaks, axis=0), by_row))
    weights = gl.exp2(
        peaks - gl.convert_layout(new_peak, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    )
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.convert_layout(gl.sum(totals * weights, axis=0), by_row)
    return new_peak, total, acc * decay[:, None] + gl.sum(accs * weights[:, :, None], axis=0)


@gluon.jit
def add_warps(softmax, by_warp, C):
    """Through shared memory, with one barrier."""
    peaks, totals, accs = by_warp
    layout: gl.constexpr = parts_layout(C.WARPS, C.DIMS)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    accs = gl.allocate_shared_memory(
        gl.float32, accs.shape, gl.SwizzledSharedLayout(4, 2, 4, [2, 1, 0]), accs
    )
    peaks = gl.allocate_shared_memory(gl.float32, peaks.shape, plain, peaks)
    totals = gl.allocate_shared_memory(gl.float32, totals.shape, plain, totals)
    by_head: gl.constexpr = gl.SliceLayout(2, layout)
    return add_parts(softmax, peaks.load(by_head), totals.load(by_head), accs.load(layout), C)


@gluon.jit
def no_keys_yet(sink_logits, kv_head, counts, C):
    rows, _dims = indices(C)
    layout: gl.constexpr = gl.SliceLayout(0, parts_layout(C.WARPS, C.DIMS))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
    peak = total - 1e30
    if sink_logits is not None:
        counts = counts & (rows < C.GROUP)
        peak = gl.load(sink_logits + kv_head * C.GROUP + rows, counts, other=-1e30) * 1.4426950408889634
        total = counts.to(gl.float32)
    return peak, total, gl.zeros([ROWS, C.DIMS], gl.float32, layout)
