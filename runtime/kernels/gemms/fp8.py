"""FP8 GEMMs on a GPU: our kernels at the shapes where they are faster, and cuBLASLt elsewhere."""

from functools import cache
from typing import TypeVar

import torch

from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.linear import Epilogue
from llmctl.runtime.kernels.linear import linear as our_linear
from llmctl.runtime.kernels.lora import Gate
from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.kernels.lora_linear import lora_linear
from llmctl.runtime.kernels.token_scales import quantize_tokens
from llmctl.runtime.kernels.tuning.linear import linear_tiles
from llmctl.runtime.kernels.tuning.lora import adapted_tiles
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear

Weights = TypeVar("Weights", bound=Fp8Linear)
ROOMY_ROWS = 64
"""The gated tiles for more rows have no shared memory to spare for scales, a bias or a 16-bit result."""


class _FusedGemm(GpuGemm[Weights]):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._scalar = cache(lambda value: torch.tensor(value, dtype=torch.float32, device=device))

    def gated(self, x: torch.Tensor, gate_up: Weights, scale: float | None) -> torch.Tensor | None:
        gate_gain, up_gain = gate_up.gains
        return self._ours(x, gate_up, (gate_gain, up_gain / (scale or 1)), FP8 if scale else self.dtype)

    def _ours(
        self, x: torch.Tensor, linear: Weights, gains: tuple[float, ...], dtype: torch.dtype
    ) -> torch.Tensor | None:
        """Our kernels give no float32 result."""
        gated = len(gains) == 2
        tiles, rows = linear_tiles(len(x), linear.weight, gated), None
        columns = linear.scales if isinstance(linear, ChannelLinear) else None
        is_plain = columns is None and linear.bias is None and dtype == FP8
        if not tiles or self.dtype == torch.float32 or (gated and len(x) > ROOMY_ROWS and not is_plain):
            return None
        if not linear.input_scale:
            x, rows = quantize_tokens(x)
        epilogue = Epilogue(rows, columns, linear.bias, None if linear.bias is None else 1 / linear.scale)
        scales = tuple(linear.scale * gain for gain in gains)
        return our_linear(x, linear.weight, scales, dtype, tiles, epilogue, linear.gelu)


class Fp8Gemm(_FusedGemm[Fp8Linear]):
    def plain(self, x: torch.Tensor, linear: Fp8Linear) -> torch.Tensor:
        if not _suits_cublas(linear):
            return super().plain(x, linear)
        if (ours := self._ours(x, linear, (1.0,), self.dtype)) is not None:
            return ours
        scales = self._scalar(linear.input_scale), self._scalar(linear.weight_scale)
        fused_bias = linear.bias if self.dtype != torch.float32 else None  # cuBLASLt has no float32 bias.
        out = torch._scaled_mm(
            x, linear.weight.T, *scales, fused_bias, out_dtype=self.dtype, use_fast_accum=True
        )
        return out if linear.bias is None or fused_bias is not None else out + linear.bias

    def adapted(
        self, linear: Fp8Linear, op: LoraParams, step: LoraState, dtype: torch.dtype, gate: Gate | None
    ) -> torch.Tensor | None:
        tiles = adapted_tiles(len(step.source), linear.weight, op.widths(linear.width), bool(gate))
        if not tiles or linear.bias is not None or self.dtype == torch.float32:
            return None
        return lora_linear(op, linear.weight, linear.scale, step, dtype, tiles, gate)


class ChannelGemm(_FusedGemm[ChannelLinear]):
    def plain(self, x: torch.Tensor, linear: ChannelLinear) -> torch.Tensor:
        if not _suits_cublas(linear):
            return super().plain(x, linear)
        if (ours := self._ours(x, linear, (1.0,), self.dtype)) is not None:
            return ours
        if linear.input_scale:
            scales = x.new_full((len(x), 1), linear.input_scale, dtype=torch.float32)
        else:
            x, scales = quantize_tokens(x)
        if self.dtype == torch.bfloat16 and is_hopper(x.device):  # Where every torch scales rows and columns.
            return torch._scaled_mm(
                x, linear.weight.T, scales, linear.scales[None], linear.bias, out_dtype=self.dtype
            )
        y = torch._scaled_mm(
            x, linear.weight.T, self._scalar(1.0), self._scalar(1.0), out_dtype=torch.float32
        )
        y.mul_(scales).mul_(linear.scales)
        return (y if linear.bias is None else y.add_(linear.bias)).to(self.dtype)


def _suits_cublas(linear: Fp8Linear) -> bool:
    width, depth = linear.weight.shape
    return width % 16 == 0 and depth % 16 == 0
