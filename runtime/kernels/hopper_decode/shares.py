"""How the programs of one KV head share a step's contexts, which only the device knows inside a graph.

The sequences lie end to end, each with a weight, and every program takes an equal share of that line.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from llmctl.runtime.kernels.common import tiles_out_of_sight

SLACK = gl.constexpr(16)
"""Reading so many tiles takes about as long as starting on a second sequence, and merging its splits."""


class Constants(NamedTuple):
    """What the kernel is compiled for. Its functions take this as `C`."""

    HEADS: gl.constexpr
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    DIMS: gl.constexpr
    QUERY: gl.constexpr
    ROTATED: gl.constexpr
    WINDOW: gl.constexpr
    SINKS: gl.constexpr
    PAGE: gl.constexpr
    PACKED: gl.constexpr
    """How many cached values a 32-bit word holds."""
    BATCH_BITS: gl.constexpr
    """A step has at most 2 to this power sequences."""
    KEYS: gl.constexpr
    """Of a tile, which one warp takes."""
    WARPS: gl.constexpr


@gluon.jit
def every_sequence(C):
    """Each warp holds all of them, so their sums need no barrier."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [C.WARPS, 1], [1, 0])
    return gl.arange(0, 1 << C.BATCH_BITS, gl.SliceLayout(0, layout))


@gluon.jit
def tiles_before(position, C):
    """How many tiles of earlier keys a token sees, and the gap that its window leaves among them."""
    gap, skipped = 0, 0
    if C.WINDOW:
        gap, skipped = tiles_out_of_sight(position + 1 - C.WINDOW, C.SINKS, C.KEYS)
    return gl.cdiv(position, C.KEYS) - skipped, (gap, skipped)


@gluon.jit
def is_visible(key, position, C):
    return (key > position - C.WINDOW) | (key < C.SINKS) if C.WINDOW else key >= 0


@gluon.jit
def _splits(tiles, programs_per_tile, C):
    """A sequence gets its part of the programs, as far as it has a tile for each of their warps."""
    fair = (tiles * programs_per_tile).to(gl.int32)
    return gl.maximum(gl.minimum(fair, gl.cdiv(tiles, C.WARPS)), 1)


@gluon.jit
def share_out(positions, count, program, programs, C):
    """Returns a plan, the sequence in which this program's share begins, and where that sequence begins.

    Where it is even enough, a program gets one split of one sequence, and weights count splits. Otherwise
    they count tiles, and a few more for starting on a sequence.
    """
    sequences = every_sequence(C)
    real = sequences < count
    tiles, _gap = tiles_before(gl.load(positions + sequences, real, other=0), C)
    total = gl.sum(tiles, axis=0)
    programs_per_tile = (programs + 0.01) / gl.maximum(total, 1)
    weights, share = gl.where(real, _splits(tiles, programs_per_tile, C), 0), 1
    too_long = (tiles - weights * SLACK) * programs_per_tile > weights
    by_tiles = gl.sum(gl.where(too_long, programs + 1, weights), axis=0) > programs
    if by_tiles:
        weights, share = gl.where(real, tiles + C.WARPS, 0), gl.cdiv(total + count * C.WARPS, programs)
    sequence, begins = 0, 0
    for bit in gl.static_range(C.BATCH_BITS):  # A bisection, since Triton can't scan this layout.
        further = sequence + (1 << C.BATCH_BITS - 1 - bit)
        before = gl.sum(gl.where(sequences < further, weights, 0), axis=0)
        passed = before <= program * share
        sequence, begins = gl.where(passed, further, sequence), gl.where(passed, before, begins)
    is_idle = program * share >= gl.sum(weights, axis=0)
    return (by_tiles, share, programs_per_tile), gl.where(is_idle, count, sequence), begins


@gluon.jit
def part_of(tiles, begins, program, plan, C):
    """A sequence's weight, its first and last program, and from which tile up to which this one reads."""
    by_tiles, share, programs_per_tile = plan
    if by_tiles:
        weight = tiles + C.WARPS
        first, last = begins // share, (begins + weight - 1) // share
        start, length = program * share - begins - C.WARPS, share
    else:
        weight = _splits(tiles, programs_per_tile, C)
        first, last = begins, begins + weight - 1
        length = gl.cdiv(tiles, weight)
        start = (program - begins) * length
    return weight, first, last, gl.maximum(start, 0), gl.minimum(gl.maximum(start + length, 0), tiles)


@gluon.jit
def row_that_writes(slots, count, table, position, C):
    """The row of this step whose key goes to that position of a table, or -1."""
    rows = every_sequence(C)
    slot = gl.load(table + position // C.PAGE, position >= 0, other=0) * C.PAGE + position % C.PAGE
    found = (gl.load(slots + rows, rows < count, other=-1) == slot) & (position >= 0)
    return gl.max(gl.where(found, rows, -1), axis=0)
