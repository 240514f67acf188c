"""The sum of a value over the ranks of tensor parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.plugins.collective import collective


@dataclass(frozen=True)
class AllReduce(Plugin):
    name = "all_reduce"
    in_place = True

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        if out.data_ptr() != x.data_ptr():
            out.copy_(x)
        with collective():
            dist.all_reduce(out)

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        """NCCL orders its kernel with the current stream, and a CUDA graph can capture it."""
        self.reference(out, x)

    def __call__(
        self,
        x: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        out: torch.Tensor | None = None,
        others: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        """In place, unless it is told where to write."""
        return super().__call__(x, state, x if out is None else out, others)
