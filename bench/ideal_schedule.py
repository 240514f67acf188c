"""The steps in which an engine that wastes nothing would run a set of requests."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class RequestShape(NamedTuple):
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    """The leading input tokens that are found in the prefix cache."""
    drafted_tokens: int = 0
    """The output tokens that are accepted drafts, and so need no step of their own."""

    @property
    def decode_steps(self) -> int:
        """The first output token comes with the prompt's last chunk."""
        return self.output_tokens - 1 - self.drafted_tokens


class Steps(NamedTuple):
    """Consecutive steps of one size. Accepted drafts are spread evenly, so a size may be fractional."""

    repeats: int
    tokens: float
    sampled_tokens: float
    """How many of a step's tokens need logits."""


def ideal_steps(
    requests: Sequence[RequestShape], max_batch_size: int, max_num_tokens: int
) -> Iterator[Steps]:
    """In-flight batching with chunked prefill: every request is there at the start, and the KV cache fits.

    A step decodes each running request, and fills the rest of its token budget with prompts, in order.
    """
    waiting = deque(requests)
    running: list[tuple[int, float]] = []  # A heap of each request's last step and its tokens a step.
    steps_done = prefilled = 0
    decoded = 0.0
    while waiting or running:
        tokens = sampled = decoded
        room, slots = max_num_tokens - round(decoded), max_batch_size - len(running)
        admitted: list[RequestShape] = []
        while waiting and room > 0 and len(admitted) < slots:
            left = waiting[0].input_tokens - waiting[0].cached_tokens - prefilled
            chunk = min(left, room)
            tokens, room, prefilled = tokens + chunk, room - chunk, prefilled + chunk
            if chunk == left:
                admitted.append(waiting.popleft())
                sampled, prefilled = sampled + 1, 0
        # With no prompt tokens in it, a step repeats until a request ends.
        repeats = 1 if tokens > decoded else running[0][0] - steps_done
        yield Steps(repeats, tokens, sampled)
        steps_done += repeats
        while running and running[0][0] == steps_done:
            decoded -= heapq.heappop(running)[1]
        decoded = decoded if running else 0.0
        for request in admitted:
            if request.decode_steps:
                each_step = (request.output_tokens - 1) / request.decode_steps
                heapq.heappush(running, (steps_done + request.decode_steps, each_step))
                decoded += each_step
