"""The running softmax of a warpgroup's rows.

A lazy one keeps a peak that is nearly right, so most tiles leave the sums as they are. Its totals have eight
columns, which spares each tile an exchange between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from llmctl.runtime.kernels.hopper_prefill.rows import indices, product_layout
from llmctl.runtime.kernels.hopper_prefill.tasks import LIFT, ROWS

HEADROOM = gl.constexpr(1.9)
"""By so much a score may exceed a lazy peak before its weight overflows float16."""


@gluon.jit
def softmax(scores, scale, peak, total, start, position, count, HALF: gl.constexpr, C):
    """As `online_softmax`, for the tile whose first key is `start`. Most tiles need no mask."""
    scores = gl.convert_layout(scores, product_layout(C.KEYS), assert_trivial=True)
    masked = start + C.KEYS > position + 1
    if C.WINDOW:
        masked |= start < position + count - C.WINDOW
    if masked:
        rows, keys = indices(HALF, C.KEYS, product_layout(C.KEYS))
        # Without the bits that a thread's lane sets, its keys are constants, and take no registers.
        lane, keys = keys & 6, keys & ~6
        own = position - start + rows // C.GROUP - lane
        visible = keys <= own
        if C.SINKS:
            visible &= (keys > own - C.WINDOW) | (keys < C.SINKS - start - lane)
        elif C.WINDOW:
            visible &= keys > own - C.WINDOW
        scores = gl.where(visible, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, axis=1) * scale - LIFT)
    if C.LAZY:
        new_peak = gl.where(new_peak > peak + HEADROOM, new_peak, peak)
    weights = gl.exp2(scores * scale[:, None] - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    if C.LAZY:
        sums = gl.sum(weights.reshape([ROWS, C.KEYS // 8, 8]), axis=1)
        total = total * decay[:, None] + gl.convert_layout(sums, product_layout(C.KEYS), assert_trivial=True)
    else:
        total = total * decay + gl.sum(weights, axis=1)
    return weights, decay, new_peak, total


@gluon.jit
def no_keys_yet(sink_logits, kv_head, HALF: gl.constexpr, C):
    """The peak and the total that a softmax starts with."""
    layout: gl.constexpr = gl.SliceLayout(1, product_layout(C.KEYS))
    peak, total = gl.full([ROWS], -1e30, gl.float32, layout), gl.zeros([ROWS], gl.float32, layout)
    if C.LEARNED_SINKS:
        heads = kv_head * C.GROUP + (HALF * ROWS + gl.arange(0, ROWS, layout)) % C.GROUP
        peak, total = gl.load(sink_logits + heads) * 1.4426950408889634 - LIFT, total + 2**LIFT
    if C.LAZY:
        total = total[:, None] * gl.full([ROWS, 8], 0.125, gl.float32, product_layout(C.KEYS))
    return peak, total


@gluon.jit
def by_row(acc, factors, C):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, product_layout(C.DIMS)))[:, None]


@gluon.constexpr_function
def _rescaling(count):
    """PTX for a thread's sums and their factors. Gluon has no branch that each warp takes for itself."""
    factors = [2 * count + (at & 2) for at in range(count)]  # Pairs of sums alternate between two rows.
    products = "".join(f"mul.f32 ${at}, ${at}, ${factor};" for at, factor in enumerate(factors))
    return f"""{{
    .reg .pred same;
    setp.eq.f32 same, ${factors[0]}, 1.0;
    setp.eq.and.f32 same, ${factors[2]}, 1.0, same;
    vote.sync.all.pred same, same, 0xffffffff;
    @same bra.uni done;
    {products}
    done:
    }}"""


@gluon.constexpr_function
def _in_place(count):
    return ",".join(["=r"] * count + [str(at) for at in range(count)] + ["r"] * count)


@gluon.jit
def by_row_unless_ones(acc, factors, C):
    EACH: gl.constexpr = C.DIMS // 2
    factors = gl.convert_layout(factors, gl.SliceLayout(1, product_layout(C.DIMS)))[:, None]
    return gl.inline_asm_elementwise(
        _rescaling(EACH), _in_place(EACH), [acc, factors], gl.float32, False, EACH
    )
