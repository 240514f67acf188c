"""4-bit weights in the one layout that every INT4 format is read into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.linear import Linear, same

RUN = 32
"""So many neighbouring inputs always share a group."""
SPAN = 4 * RUN


@dataclass(frozen=True, eq=False, kw_only=True)
class Int4Linear(Linear):
    """`(x * smoothing)[:, order] @ ((codes - zero) * scale).T + bias`, with codes from 0 to 15.

    `weight` is int16. Each row is cut into spans of four runs, and a span's word `j` holds the code `j` of
    each run, the first in its lowest bits. So one mask and one shift turn a tile of words into a tile of a
    run's weights, with nothing moving between a GPU's threads. The last span is padded.
    """

    groups: torch.Tensor
    """`[groups, out, 2]`: each scale and zero, in the activations' type."""
    group_size: int
    inputs: int
    """The width of `x`."""
    order: torch.Tensor | None = None
    """The input that each column multiplies, where that is not its own."""
    smoothing: torch.Tensor | None = None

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
        runs = F.pad(codes, (0, -len(owners) % SPAN)).unflatten(1, (-1, 4, RUN)).unbind(2)
        words = torch.stack([runs[0] | runs[1] << 4, runs[2] | runs[3] << 4], dim=3)
        groups = torch.stack([scales.to(dtype), zeros.to(dtype)], dim=2)[owners[::group_size]]
        return cls(
            name,
            words.flatten(1).contiguous().view(torch.int16),
            groups=groups.contiguous(),
            group_size=group_size,
            order=None if in_place else order.int(),
            inputs=len(inputs),
        )

    @property
    def depth(self) -> int:
        """How many codes a row has."""
        return len(self.groups) * self.group_size

    def codes(self) -> torch.Tensor:
        """`[out, depth]`, as uint8."""
        low, high = self.weight.view(torch.uint8).unflatten(1, (-1, RUN, 2)).unbind(3)
        return torch.stack([low & 15, low >> 4, high & 15, high >> 4], dim=2).flatten(1)[:, : self.depth]

    def rows(self, rows: slice) -> Self:
        """Some of the outputs, without their bias."""
        return replace(self, weight=self.weight[rows], groups=self.groups[:, rows], bias=None)

    def dense(self) -> torch.Tensor:
        scales, zeros = self.groups.float().permute(2, 1, 0)[..., None]
        matrix = self.codes().float().unflatten(1, (-1, self.group_size)).sub_(zeros).mul_(scales).flatten(1)
        if self.order is not None:
            matrix = matrix.new_zeros(self.width, self.inputs).index_add_(1, self.order, matrix)
        return matrix if self.smoothing is None else matrix.mul_(self.smoothing)

    def for_cpu(self) -> Linear:
        return Linear(
            self.name, self.dense().to(self.groups.dtype), self.bias, gains=self.gains, gelu=self.gelu
        )

    def stacks_with(self, other: Linear) -> bool:
        return (
            isinstance(other, Int4Linear)
            and other.group_size == self.group_size
            and same(other.order, self.order)
            and same(other.smoothing, self.smoothing)
        )

    def stacked(self, parts: Sequence[Self]) -> Self:
        return replace(super().stacked(parts), groups=torch.cat([part.groups for part in parts], dim=1))
