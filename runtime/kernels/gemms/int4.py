"""INT4 and NVFP4 GEMMs on a GPU: our kernels, or cuBLAS on an unpacked copy where there are many rows."""

import torch
import torch.nn.functional as F

from llmctl.runtime.kernels import int4
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.hopper_int4.launch import hopper_int4_gemm
from llmctl.runtime.kernels.tuning.int4 import hopper_int4_tiles, int4_tiles
from llmctl.runtime.weights.int4 import Int4Linear


class Int4Gemm(GpuGemm[int4.Packed]):
    """The kernels widen the codes to 16 bits, so float32 runs without them."""

    def plain(self, x: torch.Tensor, linear: int4.Packed) -> torch.Tensor:
        if self.dtype == torch.float32:
            return super().plain(x, linear)
        if (ours := self._ours(x, linear, gated=False)) is not None:
            return ours
        return F.linear(int4.arranged(x, linear), int4.unpacked(linear, self.dtype), linear.bias)

    def gated(self, x: torch.Tensor, gate_up: int4.Packed, scale: float | None) -> torch.Tensor | None:
        return None if scale or self.dtype == torch.float32 else self._ours(x, gate_up, gated=True)

    def _ours(self, x: torch.Tensor, linear: int4.Packed, *, gated: bool) -> torch.Tensor | None:
        if isinstance(linear, Int4Linear) and (hoppers := hopper_int4_tiles(x, linear, gated)):
            return hopper_int4_gemm(x, linear, hoppers, gated, self.successors.get(linear))
        tiles = int4_tiles(len(x), linear, gated)
        return int4.linear(x, linear, tiles, gate=gated) if tiles else None
