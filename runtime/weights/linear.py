"""The weights of a GEMM. `Linear` is the unquantized weight type, and the base class of all others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.activations import UNQUANTIZED, Activations, Fp8PerTensor
from llmctl.runtime.weights.fp8 import scaled
from llmctl.runtime.weights.onnx_ops import OnnxOps

STRIP = 64


@dataclass(frozen=True, eq=False)
class Linear:
    """`x @ weight.T + bias`, for one projection or several stacked.

    A new weight type must override `dense`, and name its own tensors in `OUTPUT_AXES`. That is enough to
    run on every back end, because the other methods are written in terms of those two. It overrides
    `activations` to get FP8 inputs, `onnx` to stay packed in a TensorRT plan, and it gets GPU kernels
    through a line in `kernels/gemms`.
    """

    OUTPUT_AXES: ClassVar[Mapping[str, int]] = {"weight": 0}
    """The tensor fields that have an entry for each output, and the axis along which those lie."""

    name: str
    weight: torch.Tensor
    """`[out, in]`, unless the type packs it."""
    bias: torch.Tensor | None = None
    """Stored divided by `gains`."""
    input_scale: float | None = None
    """If there is one, the operation before this GEMM hands it FP8 values under this scale."""
    weight_scale: float = 1.0
    gains: tuple[float, ...] = (1.0,)
    """Stacked projections may each have their own weight scale, but a fast GEMM takes only one. It takes the
    smallest, so that nothing overflows, and whatever reads its output multiplies each part by its gain."""
    gelu: bool = False
    """For a gate and its partner: the activation is GELU's tanh form, not SiLU."""

    @property
    def activations(self) -> Activations:
        """The form in which the GEMM multiplies its input."""
        return Fp8PerTensor(self.input_scale) if self.input_scale else UNQUANTIZED

    @property
    def scale(self) -> float:
        return (self.input_scale or 1.0) * self.weight_scale

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.weight)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """All that the GEMM reads of the weights, without the bias."""
        return [each for key, each in vars(self).items() if isinstance(each, torch.Tensor) and key != "bias"]

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The `[out, in]` matrix that these weights stand for, without the gains."""
        return scaled(self.weight.to(dtype), self.weight_scale)

    def gemm(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The GEMM in plain PyTorch, with the bias. It runs on any device."""
        return matmul(self.activations.rounded(x, dtype), self.dense(dtype), self.bias)

    def onnx(self, ops: OnnxOps, x: str) -> str:
        """Add the GEMM to a graph, without the bias, and return the name of its result."""
        matrix = self.dense(ops.dtype)
        weight = ops.matrix(matrix)
        return ops.graph.node("Gemm", self.activations.onnx(ops, x, matrix.shape[1]), weight, transB=1)

    def for_cpu(self) -> "Linear":
        """The same GEMM, with its weights held in the way that is fastest on a CPU."""
        return self

    def rows(self, rows: slice) -> Self:
        """Some of the outputs, without their bias."""
        changes: dict[str, Any] = {
            key: getattr(self, key)[(slice(None),) * axis + (rows,)] for key, axis in self.OUTPUT_AXES.items()
        }
        return replace(self, bias=None, **changes)

    def stacks_with(self, other: "Linear") -> bool:
        """Whether one GEMM can compute both."""
        return type(other) is type(self) and type(other.activations) is type(self.activations)

    def stacked(self, parts: Sequence[Self]) -> Self:
        """The parts as one GEMM. `self` is the first of them."""
        least = min(part.weight_scale for part in parts)
        joined: dict[str, Any] = {
            key: torch.cat([getattr(part, key) for part in parts], axis)
            for key, axis in self.OUTPUT_AXES.items()
        }
        return replace(
            self,
            input_scale=max(part.input_scale or 0.0 for part in parts) or None,
            weight_scale=least,
            gains=tuple(part.weight_scale / least for part in parts),
            **joined,
        )


def matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`. With few rows, a CPU is faster on strips of the weight that stay in its L2 cache."""
    if x.is_cuda or len(x) > STRIP or len(weight) % STRIP or x.dtype != torch.float32:
        return F.linear(x, weight, bias)
    strips = weight.unflatten(0, (-1, STRIP)).mT
    y = torch.bmm(x.expand(len(strips), -1, -1), strips).transpose(0, 1).flatten(1)
    return y if bias is None else y + bias
