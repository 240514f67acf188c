"""FP8 GEMMs on a GPU: our kernels at the shapes where they are faster, and cuBLASLt elsewhere."""

from functools import cache

import torch

from llmctl.runtime.kernels import tuning
from llmctl.runtime.kernels.common import is_hopper
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.linear import linear as our_linear
from llmctl.runtime.kernels.lora import Gate
from llmctl.runtime.kernels.lora_args import LoraParams, LoraState
from llmctl.runtime.kernels.lora_linear import lora_linear
from llmctl.runtime.kernels.token_scales import quantize_tokens
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear


class Fp8Gemm(GpuGemm[Fp8Linear]):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._scalar = cache(lambda value: torch.tensor(value, dtype=torch.float32, device=device))

    def plain(self, x: torch.Tensor, linear: Fp8Linear) -> torch.Tensor:
        if not _suits_cublas(linear):
            return super().plain(x, linear)
        if self._suits_our_kernels(linear) and (tiles := tuning.linear_tiles(len(x), linear.weight, False)):
            return our_linear(x, linear.weight, (linear.scale,), self.dtype, tiles)
        scales = self._scalar(linear.input_scale), self._scalar(linear.weight_scale)
        fused_bias = linear.bias if self.dtype != torch.float32 else None  # cuBLASLt has no float32 bias.
        out = torch._scaled_mm(
            x, linear.weight.T, *scales, fused_bias, out_dtype=self.dtype, use_fast_accum=True
        )
        return out if linear.bias is None or fused_bias is not None else out + linear.bias

    def gated(self, x: torch.Tensor, gate_up: Fp8Linear, scale: float | None) -> torch.Tensor | None:
        if not scale or gate_up.gelu or not self._suits_our_kernels(gate_up):
            return None
        if not (tiles := tuning.linear_tiles(len(x), gate_up.weight, True)):
            return None
        gate_gain, up_gain = gate_up.gains
        scales = gate_up.scale * gate_gain, gate_up.scale * up_gain / scale
        return our_linear(x, gate_up.weight, scales, FP8, tiles)

    def adapted(
        self, linear: Fp8Linear, op: LoraParams, step: LoraState, dtype: torch.dtype, gate: Gate | None
    ) -> torch.Tensor | None:
        tiles = tuning.adapted_tiles(len(step.source), linear.weight, op.widths(linear.width), bool(gate))
        if not tiles or not self._suits_our_kernels(linear):
            return None
        return lora_linear(op, linear.weight, linear.scale, step, dtype, tiles, gate)

    def _suits_our_kernels(self, linear: Fp8Linear) -> bool:
        """They add no bias, and give no float32 result."""
        return linear.bias is None and self.dtype != torch.float32


class ChannelGemm(GpuGemm[ChannelLinear]):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._one = cache(lambda: torch.tensor(1.0, dtype=torch.float32, device=device))

    def plain(self, x: torch.Tensor, linear: ChannelLinear) -> torch.Tensor:
        if not _suits_cublas(linear):
            return super().plain(x, linear)
        if linear.input_scale:
            scales = x.new_full((len(x), 1), linear.input_scale, dtype=torch.float32)
        else:
            x, scales = quantize_tokens(x)
        if self.dtype == torch.bfloat16 and is_hopper(x.device):  # Where every torch scales rows and columns.
            return torch._scaled_mm(
                x, linear.weight.T, scales, linear.scales[None], linear.bias, out_dtype=self.dtype
            )
        y = torch._scaled_mm(x, linear.weight.T, self._one(), self._one(), out_dtype=torch.float32)
        y.mul_(scales).mul_(linear.scales)
        return (y if linear.bias is None else y.add_(linear.bias)).to(self.dtype)


def _suits_cublas(linear: Fp8Linear) -> bool:
    width, depth = linear.weight.shape
    return width % 16 == 0 and depth % 16 == 0
