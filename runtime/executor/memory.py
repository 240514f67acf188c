"""The memory plan: how large the cache can and need be."""

from dataclasses import dataclass

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.backends.base import Setup
from llmctl.runtime.executor.cache import bytes_per_token


@dataclass(frozen=True)
class Headroom:
    """A device's memory, with the weights loaded."""

    total_bytes: int
    activation_bytes: int
    free_bytes: int
    """What is left after the activations too."""


@dataclass(frozen=True)
class MemoryPlan:
    device_bytes: int
    weight_bytes: int
    activation_bytes: int
    bytes_per_token: int
    tokens_per_block: int
    num_blocks: int
    """Includes the padding block."""
    bound: str
    """What kept the cache from being larger."""

    @classmethod
    def make(cls, setup: Setup, weight_bytes: int, room: Headroom) -> "MemoryPlan":
        limits, options, per_token = setup.limits, setup.options.kv_cache_config, bytes_per_token(setup)
        affordable = int(room.free_bytes * options.free_gpu_memory_fraction) // (
            per_token * limits.tokens_per_block
        )
        bounds = {
            "max_batch_size x max_seq_len": limits.max_batch_size * limits.blocks_for(limits.max_seq_len),
            "free_gpu_memory_fraction": affordable - 1,
        }
        if options.max_tokens:
            bounds["max_tokens"] = limits.blocks_for(options.max_tokens)
        bound = min(bounds, key=bounds.__getitem__)
        if bounds[bound] < 1:
            raise LlmctlError(
                f"no memory is left for the cache after {_size(weight_bytes)} of weights and "
                f"{_size(room.activation_bytes)} of activations; lower runtime.max_num_tokens or "
                "runtime.max_batch_size, or raise runtime.kv_cache_config.free_gpu_memory_fraction"
            )
        sizes = (room.total_bytes, weight_bytes, room.activation_bytes, per_token)
        return cls(*sizes, limits.tokens_per_block, bounds[bound] + 1, bound)

    @property
    def cache_tokens(self) -> int:
        return (self.num_blocks - 1) * self.tokens_per_block

    @property
    def cache_bytes(self) -> int:
        return self.num_blocks * self.tokens_per_block * self.bytes_per_token

    def __str__(self) -> str:
        return (
            f"weights {_size(self.weight_bytes)}, activations {_size(self.activation_bytes)}, "
            f"cache {_size(self.cache_bytes)} of {_size(self.device_bytes)}: {self.num_blocks:,} blocks, "
            f"{self.cache_tokens:,} tokens at {_size(self.bytes_per_token)} each, bound by {self.bound}"
        )


def _size(count: float) -> str:
    unit, scale = next(
        pair
        for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        if count >= pair[1] or pair[0] == "KiB"
    )
    return f"{count / scale:.2f} {unit}"
