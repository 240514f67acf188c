"""A client and its executor in the caller's own thread, for benchmarks and evaluations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.executor.cache_tensors import cache_dtype
from llmctl.runtime.executor.client import Client
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.messages import Cancel, ResetPrefixCache, Update
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import RequestOutput
from llmctl.runtime.text.tokenizer import Tokenizer


class InprocClient:
    """`submit` requests, then call `step` while it `has_work`."""

    def __init__(self, runner: Runner, memory_plan: MemoryPlan, tokenizer: Tokenizer | None = None) -> None:
        self.executor, self.client = Executor(runner, memory_plan, tokenizer), Client(runner.setup, tokenizer)
        self.setup, self.memory_plan, self.cache_dtype = runner.setup, memory_plan, cache_dtype(runner.setup)
        self.tokenizer, self.adapters = tokenizer, self.client.adapters
        self.backend_name, self.device_name = runner.backend.name, self.executor.device_name
        self.stats = self.executor.stats
        self.observe_logits: Callable[[RequestOutput, int, torch.Tensor], None] | None = None
        """Gets each chunk of a request with `prompt_logprobs`: its first position, and its logits."""

    @property
    def has_work(self) -> bool:
        return self.executor.has_work

    def submit(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        adapter: Adapter | None = None,
        *,
        score_from: int = 0,
    ) -> RequestOutput:
        """Queue a request, with an adapter from `adapters`. Its output is cut off at `max_seq_len`.

        With `prompt_logprobs`, it gets those of the tokens after the position `score_from`.
        """
        if self.executor.closed:
            raise LlmctlError("the engine has been shut down")
        request, order = self.client.open(prompt_ids, params, adapter)
        if score_from:
            order = replace(order, sampling=replace(order.sampling, score_from=score_from))
        self._apply(self.executor.handle(order))
        return request

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the requests that got a token.

        If one fails, this raises its InputError, so that no measurement leaves it out. The others can go on.
        """
        self.executor.observe_logits = self._observe if self.observe_logits else None
        return self._apply(self.executor.step())

    def cancel(self, request: RequestOutput) -> None:
        """End a request now, keeping what it has produced."""
        self._apply(self.executor.handle(Cancel(request.request_id)))

    def reset_prefix_cache(self) -> None:
        self._apply(self.executor.handle(ResetPrefixCache()))

    def take_cache_events(self) -> list[dict[str, Any]]:
        return self.client.take_cache_events()

    def close(self) -> None:
        """Cancel every request, and release the device's memory."""
        try:
            self._apply(self.executor.cancel_all())
        finally:
            self.adapters.clear()
            self.executor.close()

    def _apply(self, update: Update) -> list[RequestOutput]:
        changes = self.client.apply(update)
        for order in changes.orders:
            self.client.apply(self.executor.handle(order))
        for error in filter(None, changes.ended.values()):
            raise InputError(error)
        return list(dict.fromkeys(changes.requests))

    def _observe(self, request_id: int, start: int, logits: torch.Tensor) -> None:
        assert self.observe_logits
        self.observe_logits(self.client[request_id], start, logits)
