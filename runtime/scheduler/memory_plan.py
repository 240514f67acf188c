"""The memory plan: how large the cache can and need be."""

from dataclasses import dataclass

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.cache_tensors import cache_dtype
from llmctl.runtime.lora.adapter import projections
from llmctl.runtime.lora.pool import rank_bytes
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import AdapterPlan
from llmctl.runtime.scheduler.windows import Window, model_groups


@dataclass(frozen=True)
class Headroom:
    """A device's memory, with the weights loaded."""

    total_bytes: int
    activation_bytes: int
    free_bytes: int
    """What is left after the activations too."""

    @classmethod
    def least(cls, rooms: "list[Headroom]") -> "Headroom":
        """What each of several ranks has at least."""
        return cls(
            min(room.total_bytes for room in rooms),
            max(room.activation_bytes for room in rooms),
            min(room.free_bytes for room in rooms),
        )


@dataclass(frozen=True)
class GroupPlan:
    """The blocks of the layers that share a window."""

    window: Window
    layers: list[int]
    bytes_per_token: int
    num_blocks: int
    """Includes the padding block."""
    num_host_blocks: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    device_bytes: int
    weight_bytes: int
    activation_bytes: int
    tokens_per_block: int
    groups: list[GroupPlan]
    bound: str
    """What kept the cache from being larger."""
    adapters: AdapterPlan

    @classmethod
    def make(cls, setup: Setup, weight_bytes: int, room: Headroom) -> "MemoryPlan":
        """Each group gets the same share of what the limits could use of it."""
        config, limits, options = setup.checkpoint.config, setup.limits, setup.options.kv_cache_config
        groups = model_groups(config, options, limits)
        a_layer = 2 * config.num_kv_heads * config.head_dim * cache_dtype(setup).itemsize
        block_bytes = [len(layers) * a_layer * limits.tokens_per_block for layers in groups.values()]
        usable = [_usable_blocks(window, setup) for window in groups]
        bound = "max_batch_size x max_seq_len"
        if options.max_tokens and (asked := limits.blocks_for(options.max_tokens)) < max(usable):
            usable, bound = [min(count, asked) for count in usable], "max_tokens"
        usable_bytes = sum(count * size for count, size in zip(usable, block_bytes, strict=True))
        adapters = AdapterPlan.make(
            setup.options, rank_bytes(setup), len(projections(setup.checkpoint)), room.free_bytes
        )
        budget = int((room.free_bytes - adapters.reserved_bytes) * options.free_gpu_memory_fraction) - sum(
            block_bytes
        )
        blocks = usable
        if budget < usable_bytes:
            blocks, bound = [count * budget // usable_bytes for count in usable], "free_gpu_memory_fraction"
        if min(blocks) < 1:
            raise InputError(
                f"no memory is left for the cache after {_size(weight_bytes)} of weights and "
                f"{_size(room.activation_bytes)} of activations; lower runtime.max_num_tokens or "
                "runtime.max_batch_size, or raise runtime.kv_cache_config.free_gpu_memory_fraction"
            )
        host_blocks = (options.host_cache_size or 0) // sum(block_bytes) if options.onboard_blocks else 0
        plans = [
            GroupPlan(window, layers, len(layers) * a_layer, count + 1, host_blocks)
            for (window, layers), count in zip(groups.items(), blocks, strict=True)
        ]
        return cls(
            room.total_bytes,
            weight_bytes,
            room.activation_bytes,
            limits.tokens_per_block,
            plans,
            bound,
            adapters,
        )

    @property
    def cache_tokens(self) -> int:
        """The tokens that the largest group holds."""
        return (max(group.num_blocks for group in self.groups) - 1) * self.tokens_per_block

    @property
    def cache_bytes(self) -> int:
        return sum(group.num_blocks * group.bytes_per_token for group in self.groups) * self.tokens_per_block

    def __str__(self) -> str:
        size, ranks = self.adapters.reserved_bytes, self.adapters.num_ranks
        adapters = f"adapters {_size(size)} for {ranks:,} ranks, " if size else ""
        return (
            f"weights {_size(self.weight_bytes)}, activations {_size(self.activation_bytes)}, {adapters}"
            f"cache {_size(self.cache_bytes)} of {_size(self.device_bytes)} (bound by {self.bound}): "
        ) + "; ".join(map(self._describe, self.groups))

    def _describe(self, group: GroupPlan) -> str:
        text = f"{group.num_blocks:,} blocks of {self.tokens_per_block} tokens"
        text += f", and {group.num_host_blocks:,} on the host," if group.num_host_blocks else ""
        text += f" at {_size(group.bytes_per_token)} a token for {len(group.layers)} layers"
        return text + (f" with a window of {group.window.size}" if group.window.size else "")


def _usable_blocks(window: Window, setup: Setup) -> int:
    """What a full batch may be promised. Behind a window that is, for each sequence, a window in hand too."""
    limits = setup.limits
    whole, steady = (each.most_blocks(limits.max_seq_len, 1, limits) for each in (Window(), window))
    prefilling = window.most_blocks(limits.max_seq_len, limits.max_num_tokens, limits)
    return limits.max_batch_size * min(whole, 2 * steady) + (2 * prefilling if steady < whole else 0)


def _size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count / 2**10:.2f} KiB"
