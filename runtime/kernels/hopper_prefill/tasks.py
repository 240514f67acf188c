"""What the three warpgroups of a program agree on: its tasks, and each task's tiles of keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from llmctl.runtime.kernels.common import tiles_out_of_sight

ROWS = gl.constexpr(64)
"""Of one warpgroup. A row is one query head of one token."""
LIFT = gl.constexpr(14)
"""Weights are 2 to this power times too large, so that small ones survive their rounding to float16."""


class Constants(NamedTuple):
    """What the kernel is compiled for. Its functions take this as `C`."""

    HEADS: gl.constexpr
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    DIMS: gl.constexpr
    QUERY: gl.constexpr
    ROTATED: gl.constexpr
    NORMED: gl.constexpr
    LEARNED_SINKS: gl.constexpr
    WINDOW: gl.constexpr
    SINKS: gl.constexpr
    PAGE: gl.constexpr
    PIECE: gl.constexpr
    """How many of a tile's keys lie in one block."""
    KEYS: gl.constexpr
    STAGES: gl.constexpr
    REGISTERS: gl.constexpr
    PINGPONG: gl.constexpr
    SPLIT: gl.constexpr
    HELD: gl.constexpr
    LAZY: gl.constexpr


@gluon.jit
def task(step, turn, C):
    """A span and a KV head: first row, number of rows, first position, start of the table, head.

    Spans come longest first, and programs are dealt them back and forth, which evens their work out. No rows
    means that no task is left, since a graph's padding comes last.
    """
    spans, num_spans, positions = step
    programs, program = gl.num_programs(0), gl.program_id(0)
    index = turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)
    span, exists = spans + index // C.KV_HEADS * 4, index < num_spans * C.KV_HEADS
    first, count = gl.load(span, exists, other=0), gl.load(span + 1, exists, other=0)
    return first, count, gl.load(positions + first), gl.load(span + 3, exists, other=0), index % C.KV_HEADS


@gluon.jit
def tiles_of(position, count, C):
    """How many tiles a span sees, and the gap that its window leaves among them."""
    gap, skipped = 0, 0
    if C.WINDOW:
        gap, skipped = tiles_out_of_sight(position + 1 - C.WINDOW, C.SINKS, C.KEYS)
    return gl.cdiv(position + count, C.KEYS) - skipped, (gap, skipped)


@gluon.jit
def first_key(tile, gap, C):
    return (gl.where(tile < gap[0], tile, tile + gap[1]) if C.WINDOW else tile) * C.KEYS


@gluon.jit
def query_offsets(first, rows, kv_head, C):
    """Where these rows of a span start in the fused queries, keys and values."""
    tokens, heads = (first + rows // C.GROUP).to(gl.int64), kv_head * C.GROUP + rows % C.GROUP
    return tokens * (C.HEADS * C.QUERY + 2 * C.KV_HEADS * C.DIMS) + heads * C.QUERY
