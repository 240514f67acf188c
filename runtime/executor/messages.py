"""All that passes between a client and the executor: orders one way, updates the other.

They hold token ids, numbers and grammars, never shared objects, and `wire` turns each into bytes. So
the executor may as well run in another process.
"""

from typing import Any

import msgspec

from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.scheduler.sampling import Sampling

Top = dict[int, float]
"""The log-probabilities of the likeliest tokens at one place, the likeliest first."""


class Submit(msgspec.Struct, tag=True):
    """Start a request, which the client has checked against the model and the limits."""

    request_id: int
    prompt_ids: list[int]
    sampling: Sampling
    adapter: Adapter | None = None


class Cancel(msgspec.Struct, tag=True):
    """End a request, which is answered by `Ended`; or just one of its outputs, which is not answered."""

    request_id: int
    index: int | None = None


class ResetPrefixCache(msgspec.Struct, tag=True):
    """Make no block of the KV cache findable."""


Order = Submit | Cancel | ResetPrefixCache


class TokenDelta(msgspec.Struct, array_like=True, gc=False):
    request_id: int
    index: int
    token_id: int
    logprob: float
    time: float
    """When it was ready, on the executor's `time.perf_counter`."""
    finish_reason: str | None
    top: Top | None = None


class PromptDelta(msgspec.Struct, array_like=True):
    request_id: int
    cached_tokens: int
    logprobs: list[float] = []
    """Of the next prompt tokens."""
    top: list[Top] = []


class Ended(msgspec.Struct, array_like=True):
    """A request has stopped short. It was cancelled, unless there is an error."""

    request_id: int
    error: str | None = None


class Update(msgspec.Struct):
    """What a step or an order has changed. It is read in the order of its fields."""

    prompts: list[PromptDelta] = []
    tokens: list[TokenDelta] = []
    ended: list[Ended] = []
    cache_events: list[dict[str, Any]] = []
