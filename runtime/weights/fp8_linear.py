"""The FP8 weight types: with one scale, and with a scale for each output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from llmctl.runtime.weights.activations import (
    Activations,
    Fp8PerTensor,
    Fp8PerToken,
    onnx_quantize_tokens,
    onnx_times_peaks,
    quantize_tokens,
)
from llmctl.runtime.weights.fp8 import FP8_MAX, widen, widen_weights
from llmctl.runtime.weights.linear import Linear, matmul
from llmctl.runtime.weights.onnx_ops import OnnxOps


@dataclass(frozen=True, eq=False)
class Fp8Linear(Linear):
    """`x @ weight.T * input_scale * weight_scale + bias`, where both `x` and `weight` are FP8."""

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return widen_weights(self.weight, self.weight_scale).to(dtype)

    def gemm(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        y = self._scaled_sums(x)
        return (y if self.bias is None else y + self.bias).to(dtype)

    def _scaled_sums(self, x: torch.Tensor) -> torch.Tensor:
        """Like a GPU, it sums in float32 and applies the scales afterwards."""
        return matmul(widen(x), widen(self.weight)).mul_(self.scale)

    def onnx(self, ops: OnnxOps, x: str) -> str:
        """TensorRT-RTX bakes a GEMM's scale into its kernel, and would compile one for each layer.

        So the GEMM gets a scale that layers share, and the kernel that follows it multiplies by the rest.
        """
        graph, (inner, outer) = (
            ops.graph,
            (_shared(it, ops.dtype) for it in (self.input_scale, self.weight_scale)),
        )
        y = graph.node(
            "Gemm", ops.dequantize(x, inner), ops.dequantize(ops.matrix(self.weight), outer), transB=1
        )
        y = graph.node(
            "Mul", graph.cast(y, ops.dtype, torch.float32), graph.scalar(self.scale / inner / outer)
        )
        return graph.cast(y, torch.float32, ops.dtype)

    def for_cpu(self) -> Self:
        """A CPU has no FP8 arithmetic, so it holds the same values in float32."""
        return replace(self, weight=widen(self.weight))


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelLinear(Fp8Linear):
    """Without an `input_scale`, the GEMM takes a 16-bit input and rounds each token to FP8 by its peak."""

    OUTPUT_AXES: ClassVar[Mapping[str, int]] = {"weight": 0, "scales": 0}

    scales: torch.Tensor
    """`[out]`, float32."""

    @property
    def activations(self) -> Activations:
        return Fp8PerTensor(self.input_scale) if self.input_scale else Fp8PerToken()

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return widen_weights(self.weight, self.scales[:, None]).to(dtype)

    def _scaled_sums(self, x: torch.Tensor) -> torch.Tensor:
        x, scales = (x, self.input_scale) if self.input_scale else quantize_tokens(x)
        return matmul(widen(x), widen(self.weight)).mul_(scales).mul_(self.scales)

    def onnx(self, ops: OnnxOps, x: str) -> str:
        """Tokens get their peaks back only after the GEMM, so that TensorRT can run that in FP8."""
        graph = ops.graph
        x, peaks = (x, None) if self.input_scale else onnx_quantize_tokens(ops, x)
        weight = graph.node("DequantizeLinear", graph.weight(self.weight), graph.weight(self.scales), axis=0)
        x = ops.dequantize(x, self.input_scale or 1 / FP8_MAX)
        y = graph.node("Gemm", x, graph.cast(weight, torch.float32, ops.dtype), transB=1)
        return y if peaks is None else onnx_times_peaks(ops, y, peaks)


def _shared(scale: float | None, dtype: torch.dtype) -> float:
    """Float16 lacks the range for unscaled sums, and takes the next power of 16 below."""
    return 16.0 ** math.floor(math.log(scale, 16)) if scale and dtype == torch.float16 else 1.0
