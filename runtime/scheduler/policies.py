"""The scheduler's policies: whom to admit, how prompts share a step, and how large a step is."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from llmctl.recipes.scheduler_options import DynamicBatchConfig
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.sequence import Sequence


class Capacity(NamedTuple):
    horizon: Callable[[Sequence], int]
    """The length up to which blocks are reserved for a running sequence."""
    preempts: bool = False
    in_waves: bool = False
    """Admit only into an empty batch, and then all who fit."""


def _whole(sequence: Sequence) -> int:
    return sequence.max_len


def _next_token(sequence: Sequence) -> int:
    """Beams are never preempted, so all their blocks stay reserved."""
    if sequence.beam_group is not None:
        return sequence.max_len
    return min(len(sequence.tokens) + sequence.max_stride, sequence.max_len)


CAPACITY_POLICIES = {
    "GUARANTEED_NO_EVICT": Capacity(_whole),
    "MAX_UTILIZATION": Capacity(_next_token, preempts=True),
    "STATIC_BATCH": Capacity(_whole, in_waves=True),
}


class Chunking(NamedTuple):
    share: Callable[[int, int], int]
    """The most that a prompt may take of a budget, with so many others still to be served."""
    together: bool = False
    """Admit all who fit first, and serve the shortest first, so that what they leave is shared too."""


CHUNKING_POLICIES = {
    "FIRST_COME_FIRST_SERVED": Chunking(lambda budget, others: budget),
    "EQUAL_PROGRESS": Chunking(lambda budget, others: max(1, budget // (others + 1)), together=True),
}


class BatchTuner:
    """Lowers the limits to suit the recent requests' mean lengths."""

    ROW_TILE = 128
    """GEMMs work in tiles of this many rows, so a few rows more cost a whole tile."""

    def __init__(self, options: DynamicBatchConfig, limits: Limits, cache_tokens: int) -> None:
        self.max_batch_size, self.max_num_tokens = limits.max_batch_size, limits.max_num_tokens
        self._options, self._limits, self._cache_tokens = options, limits, cache_tokens
        self._recent: deque[tuple[int, int]] = deque()
        self._inputs = self._totals = 0

    def observe(self, input_len: int, max_len: int) -> None:
        options, limits, recent = self._options, self._limits, self._recent
        recent.append((input_len, max_len))
        full = len(recent) > options.dynamic_batch_moving_average_window
        old_input, old_total = recent.popleft() if full else (0, 0)
        self._inputs += input_len - old_input
        self._totals += max_len - old_total
        if options.enable_batch_size_tuning:
            fit = self._cache_tokens // (
                limits.blocks_for(self._totals // len(recent)) * limits.tokens_per_block
            )
            whole_tiles = fit - fit % self.ROW_TILE
            barely_over = 0 < fit <= whole_tiles * 1.25
            self.max_batch_size = (
                min(whole_tiles, limits.max_batch_size) if barely_over else limits.max_batch_size
            )
        if options.enable_max_num_tokens_tuning:  # Where output dominates, large prefill steps only stall it.
            ratio = self._inputs / (self._totals - self._inputs)
            tuned = limits.max_num_tokens // (1 if ratio > 2 else 2 if ratio > 0.5 else 4)
            self.max_num_tokens = max(tuned, limits.max_batch_size)
