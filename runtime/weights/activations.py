"""The forms in which a GEMM can want its input: 16-bit, or FP8 with a scale per tensor, token or block.

A scale per tensor is known in advance, so the operation before the GEMM hands it FP8 at no extra cost.
The other scales depend on the values, so the GEMM is handed 16 bits and rounds them itself.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.fp8 import FP8_MAX, quantize, widen
from llmctl.runtime.weights.onnx_ops import OnnxOps

FLOAT = torch.float32
LEAST_PEAK = 1e-12
"""Keeps a row of zeros from being divided by zero."""


@dataclass(frozen=True)
class Activations:
    """Unquantized activations. Each FP8 form is a subclass."""

    def rounded(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The numbers that the GEMM multiplies when it is handed `x`."""
        return x.to(dtype)

    def onnx(self, ops: OnnxOps, x: str, width: int) -> str:
        """`rounded`, as ONNX."""
        return x


@dataclass(frozen=True)
class Fp8PerTensor(Activations):
    scale: float

    def rounded(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return (widen(x) * self.scale).to(dtype)

    def onnx(self, ops: OnnxOps, x: str, width: int) -> str:
        return ops.dequantize(x, self.scale)


@dataclass(frozen=True)
class Fp8PerToken(Activations):
    def rounded(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values, scales = quantize_tokens(x)
        return (widen(values) * scales).to(dtype)

    def onnx(self, ops: OnnxOps, x: str, width: int) -> str:
        values, peaks = onnx_quantize_tokens(ops, x)
        return onnx_times_peaks(ops, ops.dequantize(values, 1 / FP8_MAX), peaks)


@dataclass(frozen=True)
class Fp8PerBlock(Activations):
    """Each `size` neighbouring values of a token share a scale. The last block may be shorter."""

    size: int = 128

    def rounded(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        blocks = F.pad(x, (0, -x.shape[1] % self.size)).reshape(-1, self.size)
        return Fp8PerToken().rounded(blocks, dtype).view(len(x), -1)[:, : x.shape[1]]

    def onnx(self, ops: OnnxOps, x: str, width: int) -> str:
        graph, padding = ops.graph, -width % self.size

        def integers(*values: int) -> str:
            return graph.node("Constant", value_ints=values)

        x = graph.node("Pad", x, integers(0, 0, 0, padding)) if padding else x
        blocks = Fp8PerToken().onnx(ops, graph.node("Reshape", x, integers(-1, self.size)), self.size)
        x = graph.node("Reshape", blocks, integers(-1, width + padding))
        return graph.node("Slice", x, integers(0), integers(width), integers(1)) if padding else x


UNQUANTIZED = Activations()


def quantize_tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values, and the `[tokens, 1]` scales that they are multiples of."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=LEAST_PEAK) / FP8_MAX
    return quantize(x / scales, 1.0), scales


def onnx_quantize_tokens(ops: OnnxOps, x: str) -> tuple[str, str]:
    """FP8 values under the scale `1 / FP8_MAX`, and each token's peak.

    TensorRT wants a Q/DQ scale to be a constant, so each token is divided by its peak beforehand.
    """
    graph = ops.graph
    wide = graph.cast(x, ops.dtype, FLOAT)
    peaks = graph.node("ReduceMax", graph.node("Abs", wide), graph.node("Constant", value_ints=[1]))
    peaks = graph.node("Max", peaks, graph.scalar(LEAST_PEAK))
    return ops.quantize(graph.node("Div", wide, peaks), 1 / FP8_MAX), peaks


def onnx_times_peaks(ops: OnnxOps, x: str, peaks: str) -> str:
    graph = ops.graph
    return graph.cast(graph.node("Mul", graph.cast(x, ops.dtype, FLOAT), peaks), FLOAT, ops.dtype)
