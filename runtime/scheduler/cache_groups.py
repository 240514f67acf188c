"""Which layers share blocks of the KV cache: those whose specs are equal, once the options are applied."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from llmctl.recipes.runtime_options import KvCacheConfig
from llmctl.runtime.checkpoint.cache_specs import CacheSpec, PagedKV


def group_layers(
    specs: Sequence[CacheSpec], options: KvCacheConfig, max_seq_len: int
) -> dict[CacheSpec, list[int]]:
    """The layers of each spec. `max_attention_window` repeats over the attention layers only."""
    groups: dict[CacheSpec, list[int]] = {}
    windows = cycle(options.max_attention_window or [max_seq_len])
    for layer, spec in enumerate(specs):
        if isinstance(spec, PagedKV):
            own, asked = spec.window or max_seq_len, next(windows)
            size, sinks = min(own, asked), (options.sink_token_length or 0) if asked < own else 0
            spec = replace(spec, window=size, sinks=sinks) if size < max_seq_len else replace(spec, window=0)
        groups.setdefault(spec, []).append(layer)
    return groups
