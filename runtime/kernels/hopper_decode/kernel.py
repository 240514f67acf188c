"""The kernel. It reads the keys of earlier steps while the GEMM before it still runs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from llmctl.runtime.kernels.common import gate_heads, narrow
from llmctl.runtime.kernels.hopper_decode.operands import ROWS
from llmctl.runtime.kernels.hopper_decode.rows import (
    add_key,
    add_parts,
    add_warps,
    angles_at,
    as_cached,
    indices,
    load_entry,
    load_head,
    no_keys_yet,
    parts_layout,
    rotate,
)
from llmctl.runtime.kernels.hopper_decode.shares import (
    is_visible,
    part_of,
    row_that_writes,
    share_out,
    tiles_before,
)
from llmctl.runtime.kernels.hopper_decode.tiles import attend_tiles, start_copies
from llmctl.runtime.kernels.hopper_prefill.tasks import first_key


@gluon.jit
def _partial(partials, program, first, kv_head, C):
    """A program has two places: for a sequence that began before its share, and one that outlasts it."""
    return partials + ((2 * program + (program == first)) * C.KV_HEADS + kv_head) * (C.GROUP * (C.DIMS + 4))


@gluon.jit
def _hand_in(softmax, partials, arrivals, program, first, last, kv_head, C):
    """Whether the sequence's other programs have all been here. The count is then zero again."""
    rows, dims = indices(C)
    own = _partial(partials, program, first, kv_head, C) + rows * (C.DIMS + 4)
    gl.store(own[:, None] + dims, softmax[2], rows[:, None] < C.GROUP)
    gl.store(own + C.DIMS, softmax[0], rows < C.GROUP)
    gl.store(own + C.DIMS + 1, softmax[1], rows < C.GROUP)
    tl.debug_barrier()
    arrived = arrivals + first * C.KV_HEADS + kv_head
    complete = gl.atomic_add(arrived, 1, sem="acq_rel") == last - first
    gl.store(arrived, 0, complete)
    return complete


@gluon.jit
def _merge(partials, first, last, kv_head, C):
    """In a fixed order, so the result does not depend on which program came last."""
    PARTS: gl.constexpr = min(8, 2 * C.WARPS)  # So many programs' softmaxes are read at once.
    layout: gl.constexpr = parts_layout(C.WARPS, C.DIMS)
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    _rows, dims = indices(C)
    softmax = no_keys_yet(None, kv_head, False, C)
    for start in range(first, last + 1, PARTS):
        programs = start + gl.arange(0, PARTS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None]
        each = _partial(partials, programs, first, kv_head, C) + rows * (C.DIMS + 4)
        real = (programs <= last) & (rows < C.GROUP)
        peaks = gl.load(each + C.DIMS, real, other=-1e30, cache_modifier=".cg")
        totals = gl.load(each + C.DIMS + 1, real, other=0.0, cache_modifier=".cg")
        accs = gl.load(each[:, :, None] + dims[None, :, :], real[:, :, None], other=0.0, cache_modifier=".cg")
        softmax = add_parts(softmax, peaks, totals, accs, C)
    return softmax


@gluon.jit(do_not_specialize=["count"])
def hopper_decode_attention_kernel(
    out, qkv, cache, positions, slots, blocks, tables, rope, qk_norm, sink_logits, partials, arrivals, count,
    q_gain, k_gain, inverse_k_scale, v_factor, eps, score_scale, out_scale, gate_gain, C,
):  # fmt: skip
    """The keys that this step writes come from `qkv`: a row's own, and those of a draft's earlier rows."""
    CACHED: gl.constexpr = cache.dtype.element_ty
    WIDE: gl.constexpr = gl.float16 if C.PACKED == 4 else CACHED
    kv_head, program = gl.program_id(0), gl.program_id(1)
    head, factors = cache + kv_head * (2 * C.PAGE * C.DIMS), (k_gain, inverse_k_scale, v_factor, eps)
    words = head.to(gl.pointer_type(gl.int32))
    rows, dims = indices(C)
    plan, sequence, begins = share_out(positions, count, program, gl.num_programs(1), C)
    share = plan[1]
    while (sequence < count) & (begins < (program + 1) * share):
        position, table = gl.load(positions + sequence), blocks + gl.load(tables + sequence)
        slot, angles = gl.load(slots + sequence).to(gl.int64), angles_at(rope, position, C)
        tiles, gap = tiles_before(position, C)
        weight, first, last, start, end = part_of(tiles, begins, program, plan, C)
        cached = position  # The keys from here on are this step's.
        while row_that_writes(slots, count, table, cached - 1, C) >= 0:
            cached = cached - 1
        context = table, position, gl.minimum(cached, first_key(end, gap, C)), gap
        buffers, following = start_copies(words, start, context, C)
        softmax = no_keys_yet(sink_logits, kv_head, program == last, C)
        heads = kv_head * C.GROUP + gl.minimum(rows, C.GROUP - 1)[:, None]
        queries = qkv + sequence * (C.HEADS * C.QUERY + 2 * C.KV_HEADS * C.DIMS) + heads * C.QUERY
        if begins <= program * share:  # This is the program's first sequence.
            gdc_wait()
            if end - start <= C.WARPS:  # No keys are left to fetch.
                gdc_launch_dependents()

        query, entry = load_head(queries, C), load_entry(qkv, sequence, kv_head, C)
        q = rotate(query, q_gain, angles, qk_norm, eps, 0, C).to(WIDE)
        k, v = as_cached(entry, angles, qk_norm, factors, CACHED, C)
        place = head + (slot // C.PAGE * (C.KV_HEADS * 2 * C.PAGE) + slot % C.PAGE) * C.DIMS + dims
        gl.store(place, k, program == last)
        gl.store(place + C.PAGE * C.DIMS, v, program == last)
        softmax = add_key(softmax, q, k, v, program == last, score_scale)
        for earlier in range(cached + last - program, position, last - first + 1):
            fresh = load_entry(qkv, row_that_writes(slots, count, table, earlier, C), kv_head, C)
            fresh_k, fresh_v = as_cached(fresh, angles_at(rope, earlier, C), qk_norm, factors, CACHED, C)
            softmax = add_key(softmax, q, fresh_k, fresh_v, is_visible(earlier, position, C), score_scale)
        by_warp = attend_tiles(q, buffers, following, words, start, end, context, score_scale, C)
        softmax = add_warps(softmax, by_warp, C)

        complete = first == last
        if first < last:
            complete = _hand_in(softmax, partials, arrivals, program, first, last, kv_head, C)
            if complete:
                softmax = _merge(partials, first, last, kv_head, C)
        inside = (rows[:, None] < C.GROUP) & complete
        result = softmax[2] * (out_scale / softmax[1])[:, None]
        result = narrow(gate_heads(result, queries + dims, inside, gate_gain, C.DIMS), out.dtype.element_ty)
        gl.store(out + (sequence * C.HEADS + heads) * C.DIMS + dims, result, inside)
        sequence, begins = sequence + 1, begins + weight
