"""How far back each layer attends. Layers that reach equally far share blocks, and form a group."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from llmctl.recipes.runtime_options import KvCacheConfig
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.limits import Limits


class Window(NamedTuple):
    size: int = 0
    """A token sees this many tokens, itself included. 0 is all of them."""
    sinks: int = 0
    """It also sees the sequence's first tokens."""

    def hidden_blocks(self, position: int, block_size: int) -> range:
        """The blocks that no token from `position` on can see."""
        return range(
            -(-self.sinks // block_size), (position + 1 - self.size) // block_size if self.size else 0
        )

    def most_blocks(self, length: int, chunk: int, limits: Limits) -> int:
        """The most that a sequence holds at once on its way to `length`, at `chunk` tokens a step."""
        blocks = limits.blocks_for(length)
        if not self.size:
            return blocks
        # The window straddles one more block, and a decode frees blocks only when it takes one.
        return min(blocks, limits.blocks_for(self.sinks) + limits.blocks_for(self.size + chunk) + 2)


def group_layers(
    reaches: Sequence[int | None], options: KvCacheConfig, max_seq_len: int
) -> dict[Window, list[int]]:
    """The layers of each window.

    `reaches` has each layer's own window, 0 if it has none, or None for a layer without attention, which
    `max_attention_window` skips as it repeats.
    """
    groups: dict[Window, list[int]] = {}
    attending = [(layer, own or max_seq_len) for layer, own in enumerate(reaches) if own is not None]
    for (layer, own), asked in zip(attending, cycle(options.max_attention_window or [max_seq_len])):
        size = min(own, asked)
        sinks = (options.sink_token_length or 0) if asked < own else 0
        groups.setdefault(Window(size, sinks) if size < max_seq_len else Window(), []).append(layer)
    return groups


def model_groups(config: ModelConfig, options: KvCacheConfig, limits: Limits) -> dict[Window, list[int]]:
    return group_layers([window or 0 for window in config.windows], options, limits.max_seq_len)
