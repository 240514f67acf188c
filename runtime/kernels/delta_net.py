"""Launches the gated delta net's kernels. Every grid follows from shapes, so a graph can hold them."""

from functools import cached_property
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from llmctl.runtime.kernels.common import chained, has_tensor_cores, is_hopper
from llmctl.runtime.kernels.delta_args import DeltaNetParams, DeltaNetState
from llmctl.runtime.kernels.delta_chunked import delta_conv_kernel, delta_list_kernel, delta_solve_kernel
from llmctl.runtime.kernels.delta_recurrent import SHORT_CHUNK, delta_decode_kernel, delta_short_kernel
from llmctl.runtime.kernels.delta_scan import delta_finish_kernel, delta_scan_kernel
from llmctl.runtime.kernels.launching import launch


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
    finish: int = 4
    """Its warps."""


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
    if not has_tensor_cores(x.device, x.dtype):
        return DeltaTiles(TokenTiles(8), TokenTiles(8), RowTiles(16, 8), RowTiles(16, 4), ScanTiles(32, 4, 1))
    scan = ScanTiles(64, 4, 3 if is_hopper(x.device) else 1)
    return DeltaTiles(TokenTiles(4), TokenTiles(4), RowTiles(32, 8, 64), RowTiles(64, 4, 168), scan)


class Launch:
    """One call of the plugin. Each method launches one kernel."""

    def __init__(
        self,
        op: DeltaNetParams,
        out: torch.Tensor,
        x: torch.Tensor,
        step: DeltaNetState,
        tiles: DeltaTiles | None = None,
    ) -> None:
        self.op, self.out, self.x, self.step, self.tiles = op, out, x, step, tiles or delta_tiles(x)
        self._chunk_rows, self._num_chunks = len(x) - len(step.decodes), len(step.chunks)
        self._keys, self._values = (max(16, next_power_of_2(dim)) for dim in (op.key_dim, op.value_dim))
        self._gains = op.qkv_gain, op.b_gain, op.a_gain
        self._norm = op.z_gain, op.norm_eps, 1 / (op.output_scale or 1)
        self._shape = {
            "KEY_HEADS": op.num_key_heads,
            "HEADS": op.num_value_heads,
            "KEY_DIM": op.key_dim,
            "VALUE_DIM": op.value_dim,
            **chained(x.device),
        }

    def run(self) -> None:
        if len(self.step.decodes):
            self.decode()
        if self._num_chunks:
            self.short()
            if self._chunk_rows > SHORT_CHUNK.value:
                self.list_tiles()
                self.conv()
                self.solve()
                self.scan()
        if self._chunk_rows:
            self.finish()

    @cached_property
    def scratch(self) -> Scratch:
        """From torch's allocator, so that it is shared with the step's other activations."""
        x, heads = self.x, self.op.num_value_heads
        return Scratch(
            mixed=x.new_empty((len(x), self.op.channels)),
            squares=x.new_empty((len(x), heads, 2, self.tiles.solve.rows)),
            decays=x.new_empty((heads, len(x), 2), dtype=torch.float32),
            listing=x.new_empty(2 + 6 * self._most_tiles(), dtype=torch.int32),
        )

    def decode(self) -> None:
        op, step, tiles = self.op, self.step, self.tiles.decode
        launch(delta_decode_kernel, (op.num_value_heads, len(step.decodes)))(
            self.out, self.x, step.gates, step.conv_state, step.delta_state, step.decodes,
            step.conv_weight, step.decay_weight, step.norm_weight, step.positions, *self._gains, *self._norm,
            TAPS=op.conv_width, KEYS=self._keys, VALUES=self._values,
            num_warps=tiles.warps, maxnreg=tiles.registers, **self._shape,
        )  # fmt: skip

    def short(self) -> None:
        op, step, tiles = self.op, self.step, self.tiles.short
        launch(delta_short_kernel, (op.num_value_heads, min(self._num_chunks, tiles.lanes)))(
            self.out, self.x, step.gates, step.conv_state, step.delta_state, step.chunks,
            step.conv_weight, step.decay_weight, step.norm_weight, step.positions, self._num_chunks,
            *self._gains, *self._norm, TAPS=op.conv_width, KEYS=self._keys, VALUES=self._values,
            num_warps=tiles.warps, num_stages=1, maxnreg=tiles.registers, **self._shape,
        )  # fmt: skip

    def list_tiles(self) -> None:
        launch(delta_list_kernel, (self._most_tiles(),))(
            self.scratch.listing, self.step.chunks, self.step.positions, self._num_chunks,
            TILE=self.tiles.solve.rows, num_warps=1, **chained(self.x.device),
        )  # fmt: skip

    def conv(self) -> None:
        op, step, tiles = self.op, self.step, self.tiles.conv
        launch(delta_conv_kernel, (2 * op.num_key_heads + op.num_value_heads, self._usual_tiles()))(
            self.scratch.mixed, self.scratch.listing, self.x, step.conv_state, step.conv_weight, op.qkv_gain,
            TAPS=op.conv_width, DIMS=max(self._keys, self._values), ROWS=tiles.rows,
            num_warps=tiles.warps, num_stages=1, maxnreg=tiles.registers, **self._shape,
        )  # fmt: skip

    def solve(self) -> None:
        tiles = self.tiles.solve
        launch(delta_solve_kernel, (self.op.num_value_heads, self._usual_tiles()))(
            *self.scratch, self.step.gates, self.step.decay_weight, len(self.x),
            self.op.b_gain, self.op.a_gain, KEYS=self._keys, TILE=tiles.rows,
            num_warps=tiles.warps, num_stages=1, maxnreg=tiles.registers, **self._shape,
        )  # fmt: skip

    def scan(self) -> None:
        op, step, tiles = self.op, self.step, self.tiles.scan
        values = min(tiles.values, self._values)
        parts = op.num_value_heads * cdiv(op.value_dim, values)
        launch(delta_scan_kernel, (parts, min(self._num_chunks, tiles.lanes)))(
            *self.scratch, step.delta_state, step.chunks, step.positions, len(self.x),
            KEYS=self._keys, VALUES=values, TILE=self.tiles.solve.rows, STAGES=tiles.stages,
            num_warps=tiles.warps, num_stages=1, **self._shape,
        )  # fmt: skip

    def finish(self) -> None:
        step = self.step
        launch(delta_finish_kernel, (self._chunk_rows,))(
            self.out, self.scratch.mixed, self.x, step.conv_state, step.chunks, step.norm_weight,
            step.positions, self._num_chunks, len(step.decodes), *self._norm,
            TAPS=self.op.conv_width, VALUES=self._values, num_warps=self.tiles.finish, **self._shape,
        )  # fmt: skip

    def _most_tiles(self) -> int:
        """A long chunk has up to two partial tiles: the last of its kept rows, and the last of its drafts."""
        long_chunks = min(self._num_chunks, self._chunk_rows // (SHORT_CHUNK.value + 1))
        return self._chunk_rows // self.tiles.solve.rows + 2 * long_chunks

    def _usual_tiles(self) -> int:
        """Enough for a few prompts. Where there are more tiles than this, some programs take several."""
        return cdiv(self._chunk_rows, self.tiles.solve.rows) + min(self._num_chunks, 8) - 1
