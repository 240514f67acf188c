"""The KV cache's tensors: each group's blocks or recurrent states, on the device and on the host."""

from collections.abc import Iterable

import torch

from llmctl.runtime.checkpoint.cache_specs import CacheSpec, PagedKV
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.block_pool import Transfer
from llmctl.runtime.scheduler.cache_groups import group_layers
from llmctl.runtime.scheduler.memory_plan import GroupPlan
from llmctl.runtime.weights.fp8 import FP8


def cache_dtype(setup: Setup) -> torch.dtype:
    """Of keys and values."""
    return FP8 if "fp8" in (setup.checkpoint.kv_cache, setup.options.kv_cache_config.dtype) else setup.dtype


def cache_groups(setup: Setup) -> dict[CacheSpec, list[int]]:
    specs = setup.checkpoint.config.cache_specs
    return group_layers(specs, setup.options.kv_cache_config, setup.limits.max_seq_len)


class CacheTensors:
    """They start with whatever the memory held: a layer reads only what has been written."""

    def __init__(self, setup: Setup, plans: list[GroupPlan] | None = None, *, num_blocks: int = 1) -> None:
        """Without `plans`, every group gets `num_blocks`."""
        self.state: dict[str, torch.Tensor] = {}
        self._places: list[list[dict[bool, torch.Tensor]]] = []
        """For each tensor of each group, its blocks by whether they are on the host."""
        for index, (spec, layers) in enumerate(cache_groups(setup).items()):
            counts = (plans[index].num_blocks, plans[index].num_host_blocks) if plans else (num_blocks, 0)
            self._places.append([])
            for name, shape, dtype in _block_tensors(spec, setup):
                device = torch.empty((len(layers), counts[0], *shape), dtype=dtype, device=setup.device)
                pinned = device.is_cuda and counts[1] > 0
                host = torch.empty((counts[1], len(layers), *shape), dtype=dtype, pin_memory=pinned)
                self._places[-1].append({False: device.transpose(0, 1), True: host})
                self.state |= {
                    f"{name}.{layer}": blocks for layer, blocks in zip(layers, device, strict=True)
                }
            if isinstance(spec, PagedKV):
                self.state |= {f"window.{layer}": torch.tensor([spec.window, spec.sinks]) for layer in layers}

    def move(self, transfers: Iterable[Transfer]) -> None:
        """Copy blocks, in order, on the current stream."""
        for move in transfers:
            for places in self._places[move.group]:
                places[move.to_host][move.target].copy_(
                    places[move.from_host][move.source], non_blocking=True
                )


def _block_tensors(spec: CacheSpec, setup: Setup) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
    """What one block of one layer is made of."""
    if isinstance(spec, PagedKV):
        return [
            (
                "cache",
                (spec.num_kv_heads, 2, setup.limits.tokens_per_block, spec.head_dim),
                cache_dtype(setup),
            )
        ]
    return [
        (name, shape, getattr(torch, dtype) if dtype else setup.dtype) for name, shape, dtype in spec.tensors
    ]
