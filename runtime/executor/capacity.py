"""Refusing limits that no memory plan could meet, before anything of their size is allocated."""

import psutil
import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.device import device_name
from llmctl.runtime.models.setup import Setup

MOST_ADAPTER_RANKS = 2**24
"""Of all the adapters of one step together."""


def check_capacity(setup: Setup) -> None:
    """It counts only the residual stream and the logits, so it refuses nothing that would fit."""
    config, limits, options = setup.checkpoint.config, setup.limits, setup.options
    host = total = psutil.virtual_memory().total
    if setup.device.type == "cuda":
        total = torch.cuda.get_device_properties(setup.device).total_memory
    values = limits.max_num_tokens * config.hidden_size + limits.max_batch_size * config.vocab_size
    if (step := values * setup.dtype.itemsize) > total:
        raise InputError(
            f"a step of {limits.max_num_tokens:,} tokens and {limits.max_batch_size:,} sequences needs more "
            f"than {_gib(step)}, and the {device_name(setup.device)} has {_gib(total)}; "
            "lower runtime.max_num_tokens or runtime.max_batch_size"
        )
    kv_cache = options.kv_cache_config
    if kv_cache.onboard_blocks and (asked := kv_cache.host_cache_size or 0) > host:
        raise InputError(
            f"runtime.kv_cache_config.host_cache_size is {_gib(asked)}, and this machine has {_gib(host)}; "
            "lower it"
        )
    adapters = options.peft_cache
    for key, ranks in (
        (
            "max_loras times peft_cache_config.max_adapter_size",
            options.loras_a_step * adapters.max_adapter_size,
        ),
        ("peft_cache_config.optimal_adapter_size", adapters.optimal_adapter_size),
    ):
        if ranks > MOST_ADAPTER_RANKS:
            raise InputError(f"runtime.{key} is {ranks:,}, and the limit is {MOST_ADAPTER_RANKS:,}; lower it")


def _gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
