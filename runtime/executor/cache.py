"""The tensors that outlive a step: the paged cache, and what attention reads beside it."""

import torch

from llmctl.runtime.backends.base import Setup
from llmctl.runtime.fp8 import FP8
from llmctl.runtime.models.weights import WeightReader

WORKSPACE_FLOATS = 2**20


def cache_dtype(setup: Setup) -> torch.dtype:
    return FP8 if "fp8" in (setup.checkpoint.kv_cache, setup.options.kv_cache_config.dtype) else setup.dtype


def bytes_per_token(setup: Setup) -> int:
    config = setup.checkpoint.config
    return config.num_layers * 2 * config.num_kv_heads * config.head_dim * cache_dtype(setup).itemsize


def allocate_cache(setup: Setup, num_blocks: int) -> dict[str, torch.Tensor]:
    """Left uninitialized: attention reads only entries that were written."""
    config = setup.checkpoint.config
    shape = (num_blocks, config.num_kv_heads, 2, setup.limits.tokens_per_block, config.head_dim)
    return {
        f"cache.{layer}": torch.empty(shape, dtype=cache_dtype(setup), device=setup.device)
        for layer in range(config.num_layers)
    }


def constant_state(setup: Setup) -> dict[str, torch.Tensor]:
    config = setup.checkpoint.config
    return {
        "rope": torch.from_numpy(config.rope.table(setup.limits.max_seq_len)).to(setup.device),
        "workspace": torch.empty(WORKSPACE_FLOATS, device=setup.device),
        **(WeightReader(setup.checkpoint, setup.dtype, setup.device).constants() if config.qk_norm else {}),
    }
