"""4-bit weights in the one layout that every INT4 format is read into."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.onnx_ops import OnnxOps
from llmctl.runtime.weights.spans import RUN, SPAN, to_codes, to_words

LARGEST_ONNX_BLOCK = 128
LARGEST_SYMMETRIC_SCALE = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Int4Linear(Linear):
    """`(x * smoothing)[:, order] @ ((codes - zero) * scale).T + bias`, with codes from 0 to 15.

    `weight` holds the codes as spans.py describes. A run's inputs always share a group.
    """

    OUTPUT_AXES: ClassVar[Mapping[str, int]] = {"weight": 0, "groups": 1}

    groups: torch.Tensor
    """`[groups, out, 2]`: each scale and zero, in the activations' type."""
    group_size: int
    inputs: int
    """The width of `x`."""
    order: torch.Tensor | None = None
    """The input that each column multiplies, where that is not its own."""
    smoothing: torch.Tensor | None = None
    symmetric: bool = False
    """Every zero is 8 and no scale exceeds `LARGEST_SYMMETRIC_SCALE`, which makes widening quicker."""

    @classmethod
    def pack(
        cls,
        name: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor,
        group_of: torch.Tensor,
        dtype: torch.dtype,
    ) -> Self:
        """From uint8 `[out, in]` codes, `[groups, out]` scales and zeros, and each input's group.

        Inputs are sorted by group, and each group is filled up to whole runs with weights of 0. That serves
        any assignment: GPTQ's activation order, and a block of columns that cuts groups.
        """
        ranks, order = group_of.long().sort(stable=True)
        used, counts = ranks.unique_consecutive(return_counts=True)
        sizes = (counts + RUN - 1) // RUN * RUN
        group_size, owners = math.gcd(*sizes.tolist()), used.repeat_interleave(sizes)
        inputs = torch.arange(len(order), device=order.device)
        in_place = len(owners) == len(order) and torch.equal(order, inputs)
        if not in_place:
            filling = sizes - counts
            places = inputs + (filling.cumsum(0) - filling).repeat_interleave(counts)
            codes = zeros.to(torch.uint8).T[:, owners].index_copy_(1, places, codes[:, order])
            order = torch.zeros_like(owners).index_copy_(0, places, order)
        groups = torch.stack([scales.to(dtype), zeros.to(dtype)], dim=2)[owners[::group_size]]
        return cls(
            name,
            to_words(codes),
            groups=groups.contiguous(),
            group_size=group_size,
            order=None if in_place else order.int(),
            inputs=len(inputs),
            symmetric=bool(((zeros == 8) & (scales.abs() <= LARGEST_SYMMETRIC_SCALE)).all()),
        )

    @property
    def depth(self) -> int:
        """How many codes a row has."""
        return len(self.groups) * self.group_size

    def codes(self) -> torch.Tensor:
        """`[out, depth]`, as uint8."""
        return to_codes(self.weight)[:, : self.depth]

    def groups_by_span(self) -> torch.Tensor:
        """`groups`, repeated and padded so that each span has one, two or four of its own."""
        size = math.gcd(self.group_size, SPAN)
        groups = self.groups.repeat_interleave(self.group_size // size, dim=0)
        return F.pad(groups, (0, 0, 0, 0, 0, -self.depth % SPAN // size))

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        matrix = dequantize(self.codes(), self.groups)
        if self.order is not None:
            matrix = matrix.new_zeros(self.width, self.inputs).index_add_(1, self.order, matrix)
        return (matrix if self.smoothing is None else matrix.mul_(self.smoothing)).to(dtype)

    def onnx(self, ops: OnnxOps, x: str) -> str:
        """TensorRT's weight-only INT4 takes no zero points, so its weights are `(code - 8) * scale`.

        What that leaves out, `(8 - zero) * scale`, is the same throughout a group. It is added by a second,
        small GEMM with the sums of the groups' inputs.
        """
        graph = ops.graph
        if self.smoothing is not None:
            x = graph.node("Mul", x, graph.weight(self.smoothing))
        if self.order is not None:
            x = graph.node("Gather", x, graph.weight(self.order), axis=1)
        size, block = self.group_size, math.gcd(self.group_size, LARGEST_ONNX_BLOCK)
        scales, zeros = self.groups.permute(2, 1, 0)
        codes = graph.int4_weight(self.codes())
        block_scales = graph.weight(scales.repeat_interleave(size // block, dim=1))
        weight = graph.node("DequantizeLinear", codes, block_scales, axis=1, block_size=block)
        y = graph.node("Gemm", x, weight, transB=1)
        if (zeros == 8).all():
            return y
        grouped = graph.node("Reshape", x, graph.node("Constant", value_ints=[0, len(self.groups), size]))
        # Means, because a sum may overflow float16.
        means = graph.node("ReduceMean", grouped, graph.node("Constant", value_ints=[2]), keepdims=0)
        offsets = ((8 - zeros.float()) * scales.float() * size).to(scales.dtype)
        return graph.node("Add", y, graph.node("Gemm", means, graph.weight(offsets), transB=1))

    def for_cpu(self) -> Linear:
        return Linear(self.name, self.dense(self.groups.dtype), self.bias, gains=self.gains, gelu=self.gelu)

    def stacks_with(self, other: Linear) -> bool:
        return (
            isinstance(other, Int4Linear)
            and other.group_size == self.group_size
            and _same(other.order, self.order)
            and _same(other.smoothing, self.smoothing)
        )

    def stacked(self, parts: Sequence[Self]) -> Self:
        return replace(super().stacked(parts), symmetric=all(part.symmetric for part in parts))


def dequantize(codes: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """The float32 values of `[..., out, in]` codes under `[..., groups, out, 2]` scales and zeros."""
    scales, zeros = groups.float().transpose(-3, -2).split(1, dim=-1)
    return codes.float().unflatten(-1, (scales.shape[-2], -1)).sub_(zeros).mul_(scales).flatten(-2)


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
