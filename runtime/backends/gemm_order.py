"""A model's GEMMs, in the order in which a step runs them."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any, cast

import torch

from llmctl.runtime.models.decoder import Model, decode
from llmctl.runtime.models.ops import Ops
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.linear import Linear


def gemm_order(model: Model, names: Collection[str] | None = None) -> list[Linear | None]:
    """Walks the decoder without computing, so that they are just what the blocks hand to their operations.

    None stands for a GEMM that is not among `names`, and for any plugin but attention.
    """
    order: list[Linear | None] = []

    def collect(*arguments: Any) -> tuple[None, None]:
        for each in arguments:
            if isinstance(each, Linear):
                order.append(each if names is None or each.name in names else None)
            elif isinstance(each, Plugin) and not isinstance(each, PagedAttention):
                order.append(None)
        return None, None

    class Collector:
        def __getattr__(self, operation: str) -> Any:
            return collect

    decode(cast(Ops[Any], Collector()), model)
    return order


def successors(order: list[Linear | None]) -> dict[Linear, torch.Tensor]:
    """For each GEMM, the weights that are read right after its own."""
    return {first: second.weight for first, second in pairwise(order) if first and second}
