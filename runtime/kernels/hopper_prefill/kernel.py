"""The kernel, and the two warpgroups that attend. It follows FlashAttention-3's order of work."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from llmctl.runtime.kernels.common import await_inputs
from llmctl.runtime.kernels.hopper_prefill.loader import load_tiles
from llmctl.runtime.kernels.hopper_prefill.rows import load_queries, product_layout, store_outputs
from llmctl.runtime.kernels.hopper_prefill.softmax import by_row, by_row_unless_ones, no_keys_yet, softmax
from llmctl.runtime.kernels.hopper_prefill.tasks import ROWS, first_key, task, tiles_of
from llmctl.runtime.kernels.rings import barriers


@gluon.constexpr_function
def _score_layout(keys, split):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, keys, 32 if split else 16])


@gluon.jit
def _terms(queries, HALF: gl.constexpr, C):
    """The vectors that add up to the queries. Those in registers spare shared memory a read for each tile."""
    layout: gl.constexpr = gl.DotOperandLayout(0, _score_layout(C.KEYS, C.SPLIT), 4 if C.SPLIT else 2)
    terms = ()
    for index in gl.static_range(2 if C.SPLIT else 1):
        term = queries.index(2 * index + HALF)
        terms += (term.load(layout) if index < C.HELD else term,)  # type: ignore[assignment]
    return terms


@gluon.jit
def _start_scores(terms, k, C):
    layout: gl.constexpr = _score_layout(C.KEYS, C.SPLIT)
    scores, k = gl.zeros([ROWS, C.KEYS], gl.float32, layout), k.permute((1, 0))
    if C.SPLIT:  # The small part comes first, since FP8 products are summed with few bits.
        scores = warpgroup_mma(terms[1], k, scores, use_acc=False, is_async=True)
    return warpgroup_mma(terms[0], k, scores, use_acc=C.SPLIT, is_async=True)


@gluon.jit
def _await_stage(filled, used, C):
    mbarrier.wait(filled.index(used % C.STAGES), used // C.STAGES & 1)


@gluon.jit
def _attend(step, ring, queries, turns, source, out, scales, sink_logits, HALF: gl.constexpr, C):
    """Takes one half of each task's rows. A tile's softmax runs while the tile before is being summed."""
    keys, values, filled, emptied = ring
    score_scale, out_scale, gate_gain = scales
    operand: gl.constexpr = gl.DotOperandLayout(0, product_layout(C.DIMS), 2)
    turn, used, beat = 0, 0, 0
    first, count, position, _table, kv_head = task(step, turn, C)
    await_inputs(True)
    while count > 0:
        tiles, gap = tiles_of(position, count, C)
        following = task(step, turn + 1, C)
        peak, total = no_keys_yet(sink_logits, kv_head, HALF, C)
        scale = load_queries(queries, source, first, count, position, kv_head, HALF, C) * score_scale
        terms = _terms(queries, HALF, C)
        acc = gl.zeros([ROWS, C.DIMS], gl.float32, product_layout(C.DIMS))

        _await_stage(filled, used, C)
        scores = warpgroup_mma_wait(0, deps=[_start_scores(terms, keys.index(used % C.STAGES), C)])
        mbarrier.arrive(emptied.index(used % C.STAGES))
        start = first_key(0, gap, C)
        weights, decay, peak, total = softmax(scores, scale, peak, total, start, position, count, HALF, C)
        p = gl.convert_layout(weights.to(values.dtype), operand)
        used += 1
        _await_stage(filled, used, C)
        for tile in range(1, tiles):
            stage, start = used % C.STAGES, first_key(tile, gap, C)
            acc = by_row_unless_ones(acc, decay, C) if C.LAZY else by_row(acc, decay, C)
            if C.PINGPONG:  # The halves take turns at the tensor cores.
                mbarrier.wait(turns.index(HALF), (beat + 1 - HALF) & 1)
                beat += 1
            scoring = _start_scores(terms, keys.index(stage), C)
            summing = warpgroup_mma(p, values.index(stage), acc, is_async=True)
            if C.PINGPONG:
                mbarrier.arrive(turns.index(1 - HALF))
            scores = warpgroup_mma_wait(1, deps=[scoring])
            weights, decay, peak, total = softmax(scores, scale, peak, total, start, position, count, HALF, C)
            # These two waits keep the compilers from moving the softmax behind the wait for the sums.
            weights, total = warpgroup_mma_wait(1, deps=[weights, total])
            used += 1
            _await_stage(filled, used, C)
            acc = warpgroup_mma_wait(0, deps=[summing])
            mbarrier.arrive(emptied.index(stage))
            p = gl.convert_layout(weights.to(values.dtype), operand)
        summing = warpgroup_mma(p, values.index(used % C.STAGES), by_row(acc, decay, C), is_async=True)
        acc = warpgroup_mma_wait(0, deps=[summing])
        mbarrier.arrive(emptied.index(used % C.STAGES))

        if C.LAZY:
            total = gl.sum(total, axis=1)
        result = by_row(acc, out_scale / total, C)
        store_outputs(out, result, source[0], gate_gain, first, count, kv_head, HALF, C)
        used, turn = used + 1, turn + 1
        first, count, position, _table, kv_head = following


@gluon.jit
def _buffers(COUNT: gl.constexpr, HEIGHT: gl.constexpr, dtype: gl.constexpr, C):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, C.DIMS], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, C.DIMS], layout)


@gluon.jit(do_not_specialize=["num_spans"])
def hopper_prefill_kernel(
    out, qkv, cache, positions, blocks, spans, num_spans, rope, qk_norm, sink_logits,
    q_gain, eps, score_scale, out_scale, gate_gain, C,
):  # fmt: skip
    """One program for each multiprocessor. Takes queries before their RoPE, and all keys from the cache."""
    WIDE: gl.constexpr = gl.float16 if cache.dtype.element_ty == gl.float8e4nv else cache.dtype.element_ty
    SCORED: gl.constexpr = gl.float8e4nv if C.SPLIT else WIDE
    queries = _buffers(4 if C.SPLIT else 2, ROWS, SCORED, C)
    keys, values = _buffers(C.STAGES, C.KEYS, SCORED, C), _buffers(C.STAGES, C.KEYS, WIDE, C)
    ring, turns = (keys, values, barriers(C.STAGES, 1), barriers(C.STAGES, 2)), barriers(2, 1)
    step, source = (spans, num_spans, positions), (qkv, rope, qk_norm, q_gain, eps)
    scales = score_scale, out_scale, gate_gain
    gl.warp_specialize(
        [
            (_attend, (step, ring, queries, turns, source, out, scales, sink_logits, gl.constexpr(0), C)),
            (_attend, (step, ring, queries, turns, source, out, scales, sink_logits, gl.constexpr(1), C)),
            (load_tiles, (step, ring, qkv, cache, blocks, C)),
        ],
        [4, 4],
        [C.REGISTERS, 504 - 2 * C.REGISTERS],  # The three share what 384 threads start with, 168 each.
    )
