"""The warpgroup that moves keys and values from the KV cache's blocks to shared memory, widening FP8."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from llmctl.runtime.kernels.async_loads import async_load
from llmctl.runtime.kernels.common import await_inputs
from llmctl.runtime.kernels.hopper_prefill.tasks import ROWS, first_key, query_offsets, task, tiles_of
from llmctl.runtime.kernels.int4 import prefetch


@gluon.jit
def _pieces(head, table, start, position, count, C):
    """For each piece of a tile, its address and how many of its keys to read. The rest may be any bits."""
    pieces = ()
    for at in gl.static_range(0, C.KEYS, C.PIECE):
        key = start + at
        present = position + count - key
        if C.WINDOW:  # A block behind the window may be someone else's by now.
            present = gl.where((key + C.PIECE > position + 1 - C.WINDOW) | (key < C.SINKS), present, 0)
        block = gl.load(table + key // C.PAGE, present > 0, other=0).to(gl.int64)
        pieces += ((head + (block * (C.KV_HEADS * 2 * C.PAGE) + key % C.PAGE) * C.DIMS, present),)
    return pieces


@gluon.jit
def _entries(piece, PLANE: gl.constexpr, EACH: gl.constexpr, ACROSS: gl.constexpr, C):
    """Plane 0 is the keys, and 1 the values. `ACROSS` threads read a row, `EACH` entries at a time."""
    layout: gl.constexpr = gl.BlockedLayout([1, EACH], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    keys = gl.arange(0, C.PIECE, gl.SliceLayout(1, layout))[:, None]
    dims = gl.arange(0, C.DIMS, gl.SliceLayout(0, layout))[None, :]
    return piece[0] + (keys * C.DIMS + dims) + PLANE * C.PAGE * C.DIMS, keys < piece[1]


@gluon.jit
def _copy(buffer, pieces, PLANE: gl.constexpr, C):
    EACH: gl.constexpr = 16 if C.SPLIT else 8
    for index in gl.static_range(len(pieces)):
        entries, present = _entries(pieces[index], PLANE, EACH, 4 if C.DIMS < 8 * EACH else 8, C)
        async_load(buffer.slice(index * C.PIECE, C.PIECE), entries, present)


@gluon.jit
def _fetch(pieces, PLANE: gl.constexpr, C):
    """Into registers. With four threads to a row, the widened stores meet in no bank."""
    fetched = ()
    for index in gl.static_range(len(pieces)):
        entries, present = _entries(pieces[index], PLANE, 16, 4, C)
        fetched += (gl.load(entries, present, other=0.0, cache_modifier=".cg"),)  # type: ignore[assignment]
    return fetched


@gluon.jit
def _widen(buffer, fetched, C):
    for index in gl.static_range(len(fetched)):
        buffer.slice(index * C.PIECE, C.PIECE).store(fetched[index].to(buffer.dtype))


@gluon.jit
def _prefetch_queries(qkv, first, count, kv_head, C):
    rows = gl.arange(0, 2 * ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    queries = qkv + query_offsets(first, gl.minimum(rows, count * C.GROUP - 1), kv_head, C)
    for line in gl.static_range(0, C.QUERY, 64):
        prefetch(queries + line)


@gluon.jit
def load_tiles(step, ring, qkv, cache, blocks, C):
    """A stage of the ring gets one tile's keys and the values of the tile before, which are used together."""
    keys, values, filled, emptied = ring
    FP8: gl.constexpr = cache.dtype.element_ty == gl.float8e4nv
    turn, used = 0, 0
    first, count, position, table, kv_head = task(step, turn, C)
    await_inputs(True)
    while count > 0:
        tiles, gap = tiles_of(position, count, C)
        head = cache + kv_head * (2 * C.PAGE * C.DIMS)
        pieces = _pieces(head, blocks + table, first_key(0, gap, C), position, count, C)
        earlier = _pieces(head, blocks + table, position + count, position, count, C)  # Nothing.
        _prefetch_queries(qkv, first, count, kv_head, C)
        for tile in range(tiles + 1):
            if FP8:
                v = _fetch(earlier, 1, C)
            if FP8 and not C.SPLIT:
                k = _fetch(pieces, 0, C)
            later = _pieces(head, blocks + table, first_key(tile + 1, gap, C), position, count, C)
            stage = used % C.STAGES
            mbarrier.wait(emptied.index(stage), (used // C.STAGES + 1) & 1)
            if FP8:
                _widen(values.index(stage), v, C)
                if not C.SPLIT:
                    _widen(keys.index(stage), k, C)
                fence_async_shared()
            else:
                _copy(values.index(stage), earlier, 1, C)
            if C.SPLIT or not FP8:
                _copy(keys.index(stage), pieces, 0, C)
                async_copy.mbarrier_arrive(filled.index(stage))
            mbarrier.arrive(filled.index(stage))
            earlier, pieces, used = pieces, later, used + 1
        turn += 1
        first, count, position, table, kv_head = task(step, turn, C)
