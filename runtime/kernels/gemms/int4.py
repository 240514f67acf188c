"""INT4 and NVFP4 GEMMs on a GPU: our kernel, or cuBLAS on an unpacked copy where there are many rows."""

import torch
import torch.nn.functional as F

from llmctl.runtime.kernels import int4
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.tuning.int4 import int4_tiles


class Int4Gemm(GpuGemm[int4.Packed]):
    """The kernels widen the codes to 16 bits, so float32 runs without them."""

    def plain(self, x: torch.Tensor, linear: int4.Packed) -> torch.Tensor:
        if self.dtype == torch.float32:
            return super().plain(x, linear)
        if tiles := int4_tiles(len(x), linear, gated=False):
            return int4.linear(x, linear, tiles)
        return F.linear(int4.arranged(x, linear), int4.unpacked(linear, self.dtype), linear.bias)

    def gated(self, x: torch.Tensor, gate_up: int4.Packed, scale: float | None) -> torch.Tensor | None:
        if scale or self.dtype == torch.float32:
            return None
        tiles = int4_tiles(len(x), gate_up, gated=True)
        return int4.linear(x, gate_up, tiles, gate=True) if tiles else None
