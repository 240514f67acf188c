"""The decoder's operations on a GPU: cuBLASLt's products and our kernels."""

from functools import cache

import torch
import torch.nn.functional as F

from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.kernels import activation, int4, norm, tuning
from llmctl.runtime.kernels.common import is_hopper, new_rows
from llmctl.runtime.kernels.linear import linear as our_linear
from llmctl.runtime.kernels.lora import Gate, lora
from llmctl.runtime.kernels.lora_linear import lora_linear
from llmctl.runtime.kernels.token_scales import quantize_tokens
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.plugins.lora import Lora, LoraState
from llmctl.runtime.weights.channels import ChannelLinear
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear


class GpuOps(PlainOps):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype)
        self.fused_norm, self.fused_swiglu = norm.add_norm, activation.swiglu
        self._scalar = cache(lambda value: torch.tensor(value, dtype=torch.float32, device=device))

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        if isinstance(linear, Int4Linear) and self.dtype != torch.float32:
            if packed := tuning.int4_tiles(len(x), linear, gated=False):
                return int4.linear(x, linear, packed)
            return F.linear(int4.arranged(x, linear), int4.unpacked(linear), linear.bias)
        if linear.weight.dtype != FP8 or any(size % 16 for size in linear.weight.shape):
            return super().linear(x, linear)
        if isinstance(linear, ChannelLinear):
            return self._channel_linear(x, linear)
        if tiles := self._tiles(x, linear, gated=False):
            return our_linear(x, linear.weight, (linear.scale,), self.dtype, tiles)
        scales = self._scalar(linear.input_scale), self._scalar(linear.weight_scale)
        fused_bias = linear.bias if self.dtype != torch.float32 else None  # cuBLASLt has no float32 bias.
        out = torch._scaled_mm(
            x, linear.weight.T, *scales, fused_bias, out_dtype=self.dtype, use_fast_accum=True
        )
        return out if linear.bias is None or fused_bias is not None else out + linear.bias

    def gated_linear(self, x: torch.Tensor, gate_up: Linear, scale: float | None) -> torch.Tensor:
        if isinstance(gate_up, Int4Linear) and self.dtype != torch.float32:
            if not scale and (packed := tuning.int4_tiles(len(x), gate_up, gated=True)):
                return int4.linear(x, gate_up, packed, gate=True)
        elif scale and not gate_up.gelu and (tiles := self._tiles(x, gate_up, gated=True)):
            gate_gain, up_gain = gate_up.gains
            scales = gate_up.scale * gate_gain, gate_up.scale * up_gain / scale
            return our_linear(x, gate_up.weight, scales, FP8, tiles)
        return super().gated_linear(x, gate_up, scale)

    def plugin(self, plugin: Plugin, x: torch.Tensor) -> torch.Tensor:
        width, dtype = plugin.output(x.shape[1], x.dtype)
        return plugin(x, self.state, new_rows(x, width, dtype) if dtype == FP8 else None)

    def adapted_linear(self, x: torch.Tensor, linear: Linear, adapters: Plugin) -> torch.Tensor:
        return self._adapted(x, linear, adapters, self.dtype, None)

    def adapted_gated_linear(
        self, x: torch.Tensor, gate_up: Linear, adapters: Plugin, scale: float | None
    ) -> torch.Tensor:
        gate_gain, up_gain = gate_up.gains
        gate = Gate(gate_gain, up_gain / (scale or 1), gate_up.gelu)
        return self._adapted(x, gate_up, adapters, FP8 if scale else self.dtype, gate)

    def _adapted(
        self, x: torch.Tensor, linear: Linear, op: Plugin, dtype: torch.dtype, gate: Gate | None
    ) -> torch.Tensor:
        assert isinstance(op, Lora)
        step = LoraState(x, *(self.state[name] for name in op.state))
        tiles = tuning.adapted_tiles(len(x), linear.weight, op.widths(linear.width), bool(gate))
        if tiles and self._is_plain(linear):
            return lora_linear(op, linear.weight, linear.scale, step, dtype, tiles, gate)
        y = self.linear(x, linear)
        out = new_rows(y, linear.width // 2, dtype) if gate else y
        lora(op, out, y, step, gate)
        return out

    def _channel_linear(self, x: torch.Tensor, linear: ChannelLinear) -> torch.Tensor:
        if linear.input_scale:
            scales = x.new_full((len(x), 1), linear.input_scale, dtype=torch.float32)
        else:
            x, scales = quantize_tokens(x)
        if self.dtype == torch.bfloat16 and is_hopper(x.device):  # Where every torch scales rows and columns.
            return torch._scaled_mm(
                x, linear.weight.T, scales, linear.scales[None], linear.bias, out_dtype=self.dtype
            )
        one = self._scalar(1.0)
        y = torch._scaled_mm(x, linear.weight.T, one, one, out_dtype=torch.float32)
        y.mul_(scales).mul_(linear.scales)
        return (y if linear.bias is None else y.add_(linear.bias)).to(self.dtype)

    def _tiles(self, x: torch.Tensor, linear: Linear, *, gated: bool) -> tuning.LinearTiles | None:
        return tuning.linear_tiles(len(x), linear.weight, gated) if self._is_plain(linear) else None

    def _is_plain(self, linear: Linear) -> bool:
        """Our FP8 products have one scale, no bias and a 16-bit result."""
        return not isinstance(linear, ChannelLinear) and linear.bias is None and self.dtype != torch.float32
