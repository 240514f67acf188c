"""A recipe's `runtime.scheduler_config`."""

from typing import Literal

from pydantic import Field, PositiveInt

from llmctl.recipes.section import Section


class DynamicBatchConfig(Section):
    """Lowering the limits at run time, to suit the recent requests' mean lengths."""

    enable_batch_size_tuning: bool = False
    """If the KV cache fits just over a multiple of 128 such requests, keep the batch to that multiple."""
    enable_max_num_tokens_tuning: bool = False
    """Halve `max_num_tokens` if inputs are at most twice the outputs, and quarter it if at most half."""
    dynamic_batch_moving_average_window: PositiveInt = 128
    """How many of the latest requests the means cover."""


class SchedulerConfig(Section):
    """Who runs in each step."""

    capacity_scheduler_policy: Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"] = (
        "GUARANTEED_NO_EVICT"
    )
    """Admit those that can finish; or all that can start, preempting later; or only into an empty batch."""
    context_chunking_policy: Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"] = "FIRST_COME_FIRST_SERVED"
    """Give a step's tokens to the earliest prompt, or share them evenly among the prompts."""
    dynamic_batch_config: DynamicBatchConfig = Field(default_factory=DynamicBatchConfig)
