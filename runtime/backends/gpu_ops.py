"""The decoder's operations on a GPU: our kernels, and the GEMMs that each weight type brings."""

from collections.abc import Mapping

import torch

from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.kernels import activation, norm
from llmctl.runtime.kernels.common import new_rows
from llmctl.runtime.kernels.gemms import GPU_GEMMS
from llmctl.runtime.kernels.gemms.base import GpuGemm
from llmctl.runtime.kernels.lora import Gate, lora
from llmctl.runtime.kernels.lora_args import LoraState
from llmctl.runtime.kernels.quantize import quantize
from llmctl.runtime.kernels.shares import summed
from llmctl.runtime.kernels.soft_cap import soft_cap
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.plugins.lora import Lora
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear


class GpuOps(PlainOps):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype)
        self.fused_norm, self.fused_swiglu = norm.add_norm, activation.swiglu
        self._gemms = {kind: make(dtype, device) for kind, make in GPU_GEMMS.items()}
        self._no_kernels: GpuGemm = GpuGemm(dtype, device)

    def expect(self, successors: Mapping[Linear, torch.Tensor]) -> None:
        for gemm in self._gemms.values():
            gemm.successors = successors

    def _gemm(self, linear: Linear) -> GpuGemm:
        return self._gemms.get(type(linear), self._no_kernels)

    def to_fp8(self, x: torch.Tensor, scale: float) -> torch.Tensor:
        return quantize(x, scale)

    def linear(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        return summed(self.linear_in_shares(x, linear), self.dtype)

    def linear_in_shares(self, x: torch.Tensor, linear: Linear) -> torch.Tensor:
        """The result, or shares that add up to it. `add_norm` takes either."""
        return self._gemm(linear).plain(x, linear)

    def gated_linear(self, x: torch.Tensor, gate_up: Linear, scale: float | None) -> torch.Tensor:
        fused = self._gemm(gate_up).gated(x, gate_up, scale)
        return super().gated_linear(x, gate_up, scale) if fused is None else fused

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return soft_cap(x, cap)

    def plugin(self, plugin: Plugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        width, dtype = plugin.output(x.shape[1], x.dtype)
        return plugin(x, self.state, new_rows(x, width, dtype) if dtype == FP8 else None, others)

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
        if (fused := self._gemm(linear).adapted(linear, op, step, dtype, gate)) is not None:
            return fused
        y = self.linear(x, linear)
        out = new_rows(y, linear.width // 2, dtype) if gate else y
        lora(op, out, y, step, gate)
        return out
