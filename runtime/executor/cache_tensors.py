"""The tensors that outlive a step: the paged cache, and what attention reads beside it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.windows import model_groups
from llmctl.runtime.weights.fp8 import FP8

if TYPE_CHECKING:
    from llmctl.runtime.scheduler.memory_plan import GroupPlan


def cache_dtype(setup: Setup) -> torch.dtype:
    return FP8 if "fp8" in (setup.checkpoint.kv_cache, setup.options.kv_cache_config.dtype) else setup.dtype


class CacheTensors:
    """Each group's blocks, on the device and on the host. Attention reads only entries that were written."""

    def __init__(self, setup: Setup, plans: "list[GroupPlan] | None" = None, *, num_blocks: int = 1) -> None:
        """Without `plans`, every group gets `num_blocks`."""
        config, dtype = setup.checkpoint.config, cache_dtype(setup)
        block = (config.num_kv_heads, 2, setup.limits.tokens_per_block, config.head_dim)
        self.state: dict[str, torch.Tensor] = {}
        self._places: list[dict[bool, torch.Tensor]] = []
        groups = model_groups(config, setup.options.kv_cache_config, setup.limits)
        for index, (window, layers) in enumerate(groups.items()):
            counts = (plans[index].num_blocks, plans[index].num_host_blocks) if plans else (num_blocks, 0)
            device = torch.empty((len(layers), counts[0], *block), dtype=dtype, device=setup.device)
            pinned = device.is_cuda and counts[1] > 0
            host = torch.empty((counts[1], len(layers), *block), dtype=dtype, pin_memory=pinned)
            self._places.append({False: device.transpose(0, 1), True: host})
            for layer, blocks in zip(layers, device, strict=True):
                self.state |= {f"cache.{layer}": blocks, f"window.{layer}": torch.tensor(window)}

    def move(self, transfers: Iterable[Transfer]) -> None:
        """Copy blocks, in order, on the current stream."""
        for move in transfers:
            places = self._places[move.group]
            places[move.to_host][move.target].copy_(places[move.from_host][move.source], non_blocking=True)
