"""Launches the gated delta net's kernels. Every grid follows from shapes, so a graph can hold them."""

from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from llmctl.runtime.kernels.common import chained, is_hopper
from llmctl.runtime.kernels.delta_args import TILE, DeltaNetParams, DeltaNetState
from llmctl.runtime.kernels.delta_chunked import delta_conv_kernel, delta_list_kernel, delta_solve_kernel
from llmctl.runtime.kernels.delta_recurrent import SHORT_CHUNK, delta_decode_kernel, delta_short_kernel
from llmctl.runtime.kernels.delta_scan import delta_finish_kernel, delta_scan_kernel


class TokenTiles(NamedTuple):
    warps: int
    registers: int | None = None
    lanes: int = 32
    """How many programs share the chunks, for each head. Most of a graph's chunks may be empty."""


class RowTiles(NamedTuple):
    rows: int
    warps: int
    registers: int | None = None


class ScanTiles(NamedTuple):
    values: int
    warps: int
    stages: int
    lanes: int = 4


class DeltaTiles(NamedTuple):
    """The kernels' settings. Hopper's were measured with tools/tune_delta_net.py."""

    decode: TokenTiles
    short: TokenTiles
    conv: RowTiles
    solve: RowTiles
    """Its rows are also the scan's."""
    scan: ScanTiles
    finish_warps: int = 4


class Scratch(NamedTuple):
    mixed: torch.Tensor
    """`[tokens, channels]`: the convolved queries, keys and values."""
    squares: torch.Tensor
    """`[tokens, value_heads, 2, tile]`: each token's row of its tile's solver and scores."""
    decays: torch.Tensor
    """`[value_heads, tokens, 2]`, float32: the decay since the token's tile began, and until it ends."""
    listing: torch.Tensor
    """Int32: the numbers of tiles and of long chunks, then rows of six.

    Row `n` describes tile `n`: its chunk's first row, its own first row within the chunk, its number of rows,
    and the chunk's slot and first position. The sixth column is the place of long chunk `n` among all chunks.
    """


def delta_tiles(x: torch.Tensor) -> DeltaTiles:
    if x.dtype == torch.float32:  # Exact float32 GEMMs do not run on the tensor cores, and are unrolled.
        return DeltaTiles(TokenTiles(8), TokenTiles(8), RowTiles(16, 8), RowTiles(16, 4), ScanTiles(32, 4, 1))
    scan = ScanTiles(64, 4, 3 if is_hopper(x.device) else 1)
    return DeltaTiles(TokenTiles(4), TokenTiles(4), RowTiles(32, 8, 64), RowTiles(TILE, 4, 168), scan)


def delta_net(
    op: DeltaNetParams,
    out: torch.Tensor,
    x: torch.Tensor,
    step: DeltaNetState,
    tiles: DeltaTiles | None = None,
) -> None:
    tiles = tiles or delta_tiles(x)
    if len(step.decodes):
        run_decodes(op, out, x, step, tiles)
    chunk_rows = len(x) - len(step.decodes)
    if len(step.chunks):
        run_short_chunks(op, out, x, step, tiles)
        if chunk_rows > SHORT_CHUNK.value:
            list_tiles(op, out, x, step, tiles)
            convolve_tiles(op, out, x, step, tiles)
            solve_tiles(op, out, x, step, tiles)
            scan_tiles(op, out, x, step, tiles)
    if chunk_rows:
        finish_chunks(op, out, x, step, tiles)


def run_decodes(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    delta_decode_kernel[(op.num_value_heads, len(step.decodes))](
        out, x, step.gates, step.conv_state, step.delta_state, step.decodes,
        step.conv_weight, step.decay_weight, step.norm_weight, step.positions, op.qkv_gain, *_norm(op),
        TAPS=op.conv_width, KEYS=_padded(op.key_dim), VALUES=_padded(op.value_dim),
        num_warps=tiles.decode.warps, maxnreg=tiles.decode.registers, **_shape(op, x),
    )  # fmt: skip


def run_short_chunks(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    delta_short_kernel[(op.num_value_heads, min(len(step.chunks), tiles.short.lanes))](
        out, x, step.gates, step.conv_state, step.delta_state, step.chunks,
        step.conv_weight, step.decay_weight, step.norm_weight, step.positions, len(step.chunks),
        op.qkv_gain, *_norm(op), TAPS=op.conv_width, KEYS=_padded(op.key_dim), VALUES=_padded(op.value_dim),
        num_warps=tiles.short.warps, num_stages=1, maxnreg=tiles.short.registers, **_shape(op, x),
    )  # fmt: skip


def list_tiles(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    rows = len(x) - len(step.decodes)
    # A long chunk has up to two partial tiles: the last of its kept rows, and the last of its drafts.
    most = rows // tiles.solve.rows + 2 * min(len(step.chunks), rows // (SHORT_CHUNK.value + 1))
    delta_list_kernel[(most,)](
        _scratch(op, x, step).listing, step.chunks, step.positions, len(step.chunks),
        TILE=tiles.solve.rows, num_warps=1, **chained(x.device),
    )  # fmt: skip


def convolve_tiles(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    conv, scratch = tiles.conv, _scratch(op, x, step)
    delta_conv_kernel[(2 * op.num_key_heads + op.num_value_heads, _tile_programs(x, step, tiles))](
        scratch.mixed, scratch.listing, x, step.conv_state, step.conv_weight, op.qkv_gain,
        TAPS=op.conv_width, DIMS=_padded(max(op.key_dim, op.value_dim)), ROWS=conv.rows,
        num_warps=conv.warps, num_stages=1, maxnreg=conv.registers, **_shape(op, x),
    )  # fmt: skip


def solve_tiles(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    solve = tiles.solve
    delta_solve_kernel[(op.num_value_heads, _tile_programs(x, step, tiles))](
        *_scratch(op, x, step), step.gates, step.decay_weight, len(x),
        KEYS=_padded(op.key_dim), TILE=solve.rows,
        num_warps=solve.warps, num_stages=1, maxnreg=solve.registers, **_shape(op, x),
    )  # fmt: skip


def scan_tiles(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    scan = tiles.scan
    values = min(scan.values, _padded(op.value_dim))
    delta_scan_kernel[(op.num_value_heads * cdiv(op.value_dim, values), min(len(step.chunks), scan.lanes))](
        *_scratch(op, x, step), step.delta_state, step.chunks, step.positions, len(x),
        KEYS=_padded(op.key_dim), VALUES=values, TILE=tiles.solve.rows, STAGES=scan.stages,
        num_warps=scan.warps, num_stages=1, **_shape(op, x),
    )  # fmt: skip


def finish_chunks(
    op: DeltaNetParams, out: torch.Tensor, x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles
) -> None:
    delta_finish_kernel[(len(x) - len(step.decodes),)](
        out, _scratch(op, x, step).mixed, x, step.conv_state, step.chunks, step.norm_weight, step.positions,
        len(step.chunks), len(step.decodes), *_norm(op),
        TAPS=op.conv_width, VALUES=_padded(op.value_dim), num_warps=tiles.finish_warps, **_shape(op, x),
    )  # fmt: skip


def _tile_programs(x: torch.Tensor, step: DeltaNetState, tiles: DeltaTiles) -> int:
    """One for each tile, if the chunks are few. Each ends in a partial tile, so many make programs loop."""
    return cdiv(len(x) - len(step.decodes), tiles.solve.rows) + min(len(step.chunks), 8) - 1


def _scratch(op: DeltaNetParams, x: torch.Tensor, step: DeltaNetState) -> Scratch:
    sizes = op.scratch_floats(len(x), x.dtype)
    mixed, squares, decays, listing = step.workspace[: sum(sizes)].split(sizes)
    return Scratch(mixed.view(x.dtype), squares.view(x.dtype), decays, listing.view(torch.int32))


def _padded(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def _norm(op: DeltaNetParams) -> tuple[float, float, float]:
    return op.z_gain, op.norm_eps, 1 / (op.output_scale or 1)


def _shape(op: DeltaNetParams, x: torch.Tensor) -> dict[str, Any]:
    return {
        "KEY_HEADS": op.num_key_heads,
        "HEADS": op.num_value_heads,
        "KEY_DIM": op.key_dim,
        "VALUE_DIM": op.value_dim,
        **chained(x.device),
    }
