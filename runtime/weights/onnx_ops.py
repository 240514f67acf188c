"""What a weight type may ask of the builder while it writes its GEMM as ONNX. Values are known by name."""

from typing import Any, Protocol

import torch


class OnnxGraph(Protocol):
    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add an operator with one output."""

    def cast(self, name: str, source: torch.dtype, dtype: torch.dtype) -> str: ...

    def weight(self, tensor: torch.Tensor) -> str: ...

    def int4_weight(self, codes: torch.Tensor) -> str:
        """An INT4 matrix of `codes - 8`."""

    def scalar(self, value: float, dtype: torch.dtype = ...) -> str: ...


class OnnxOps(Protocol):
    @property
    def graph(self) -> OnnxGraph: ...

    @property
    def dtype(self) -> torch.dtype:
        """The type of unquantized activations."""

    def matrix(self, tensor: torch.Tensor) -> str:
        """Like `graph.weight`, except that a tied embedding is not stored a second time."""

    def quantize(self, wide: str, scale: float) -> str:
        """From float32 to FP8."""

    def dequantize(self, x: str, scale: float) -> str:
        """From FP8 to `dtype`, in the form that TensorRT folds into an FP8 GEMM."""
