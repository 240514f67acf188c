"""The executor: requests in, tokens out."""

import random
import time
from array import array
from collections import abc
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.device import device_name
from llmctl.runtime.executor.block_manager import BlockManager
from llmctl.runtime.executor.cache import cache_dtype
from llmctl.runtime.executor.memory import MemoryPlan
from llmctl.runtime.executor.runner import Launch, Runner
from llmctl.runtime.executor.scheduler import Scheduler
from llmctl.runtime.executor.sequence import Sequence
from llmctl.runtime.executor.stats import Stats
from llmctl.runtime.executor.step import Step
from llmctl.runtime.request import CompletionOutput, RequestOutput, SamplingParams
from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.tokenizer import Tokenizer


@dataclass(slots=True)
class InFlight:
    launch: Launch
    outputs: list[tuple[int, Sequence]]
    """The rows whose draw is an output token, and whose."""


class Executor:
    """One thread drives it: `submit` requests, then call `step` while it `has_work`."""

    def __init__(self, runner: Runner, memory_plan: MemoryPlan, tokenizer: Tokenizer | None = None) -> None:
        self.setup, self.memory_plan, self.tokenizer = runner.setup, memory_plan, tokenizer
        self.backend_name, self.device_name = runner.backend.name, device_name(self.setup.device)
        self.cache_dtype = cache_dtype(self.setup)
        self.stats = Stats()
        self.observe_logits: abc.Callable[[RequestOutput, int, torch.Tensor], None] | None = None
        """Gets each chunk of a request with `prompt_logprobs`: its first position, and its logits."""
        limits, options, self._config = self.setup.limits, self.setup.options, self.setup.checkpoint.config
        blocks = BlockManager(
            limits, memory_plan.num_blocks, reuse=options.kv_cache_config.enable_block_reuse
        )
        self.scheduler = Scheduler(
            limits, blocks, self._config.vocab_size, chunked=options.enable_chunked_prefill
        )
        self._runner, self._closed = runner, False
        self._in_flight: InFlight | None = None
        self._live: dict[RequestOutput, list[Sequence]] = {}
        self._ids, self._entropy = count(), random.Random()

    @property
    def has_work(self) -> bool:
        return bool(self._live or self._in_flight)

    def step(self) -> list[RequestOutput]:
        """Schedule, launch, collect. Returns the requests that got a token.

        With overlap, what is collected is the step before, so the device has work while the host reads it.
        """
        scheduled = self.scheduler.schedule()
        launched = self._launch(*scheduled) if scheduled else None
        if self.setup.options.disable_overlap_scheduler:
            ready = launched
        else:
            ready, self._in_flight = self._in_flight, launched
        return self._collect(ready) if ready else []

    def submit(self, prompt_ids: abc.Sequence[int], params: SamplingParams) -> RequestOutput:
        """Queue a request. Its output is cut off where it would pass `max_seq_len`."""
        tokens = self._checked(prompt_ids, params)
        max_len = min(len(tokens) + params.max_tokens, self.setup.limits.max_seq_len)
        if max_len > self.memory_plan.cache_tokens:
            raise InputError(
                f"the request may reach {max_len} tokens, but the cache holds "
                f"{self.memory_plan.cache_tokens} (bound by {self.memory_plan.bound}); "
                "lower its max_tokens, or allow a larger cache"
            )
        outputs = [
            CompletionOutput(index, logprobs=[] if params.logprobs else None) for index in range(params.n)
        ]
        prompt = prompt_ids if isinstance(prompt_ids, list) else tokens.tolist()
        request = RequestOutput(next(self._ids), prompt, outputs)
        request.prompt_logprobs = [] if params.prompt_logprobs else None
        stop_ids = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self._config.eos_token_ids
        )
        seeds = self._entropy if params.seed is None else random.Random(f"{params.seed}")
        sequences = [
            Sequence(request, output, params, tokens[:], max_len, stop_ids, seeds.getrandbits(64))
            for output in outputs
        ]
        if params.detokenize and self.tokenizer:
            for sequence in sequences:
                sequence.detokenizer = Detokenizer(self.tokenizer, prompt, params.stop_strings)
        self._live[request] = sequences
        self.scheduler.waiting += sequences
        return request

    def cancel(self, request: RequestOutput) -> None:
        """End a request now, keeping what it has produced."""
        for sequence in self._live.get(request, ()):
            if not sequence.output.finish_reason:
                self._finish(sequence, "cancelled")

    def reset_prefix_cache(self) -> None:
        self.scheduler.blocks.pool.forget()

    def close(self) -> None:
        """Cancel every request, and release the device's memory."""
        if not self._closed:
            for request in list(self._live):
                self.cancel(request)
            self._closed, self._in_flight = True, None
            self._runner.close()

    def _checked(self, prompt_ids: abc.Sequence[int], params: SamplingParams) -> "array[int]":
        if self._closed:
            raise LlmctlError("the engine has been shut down")
        limits, vocabulary = self.setup.limits, f"the vocabulary (0 to {self._config.vocab_size - 1})"
        try:
            tokens = array("i", prompt_ids)
        except (TypeError, OverflowError):
            raise InputError(f"a prompt's token ids must be integers in {vocabulary}") from None
        if not tokens:
            raise InputError("the prompt is empty")
        ids = np.frombuffer(tokens, np.uint32)
        if ids.max() >= self._config.vocab_size:
            raise InputError(f"the prompt's token id {tokens[ids.argmax()]} is outside {vocabulary}")
        if len(tokens) >= limits.max_seq_len:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for output within max_seq_len "
                f"{limits.max_seq_len}; shorten it, or raise build.max_seq_len"
            )
        if len(tokens) > limits.max_num_tokens and not self.setup.options.enable_chunked_prefill:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, more than max_num_tokens {limits.max_num_tokens}; "
                "set runtime.enable_chunked_prefill, or raise the limit"
            )
        if params.stop_strings and not self.tokenizer:
            raise InputError("stop strings need a tokenizer, and this model has none; use stop_token_ids")
        return tokens

    def _launch(self, step: Step, sequences: list[Sequence]) -> InFlight:
        launch = self._runner.launch(step)
        self.stats.count_step(step)
        if launch.scored_logits is not None:
            chunks = launch.scored_logits.split(step.counts[step.scored].tolist())
            for row, logits in zip(step.scored, chunks, strict=True):
                self._score(sequences[row].request, int(step.starts[row]), logits)
            launch.scored_logits = None
        return InFlight(
            launch, [(row, sequence) for row, sequence in enumerate(sequences) if sequence.pending >= 0]
        )

    def _score(self, request: RequestOutput, start: int, logits: torch.Tensor) -> None:
        if self.observe_logits:
            self.observe_logits(request, start, logits)
        targets = torch.tensor(
            request.prompt_token_ids[start + 1 : start + 1 + len(logits)], dtype=torch.int64
        )
        assert request.prompt_logprobs is not None
        for rows, wanted in zip(
            logits[: len(targets)].split(64), targets.to(logits.device).split(64), strict=True
        ):
            request.prompt_logprobs += rows.float().log_softmax(1).gather(1, wanted[:, None])[:, 0].tolist()

    def _collect(self, step: InFlight) -> list[RequestOutput]:
        draws = step.launch.draws()
        tokens, logprobs, now = draws["token"].tolist(), draws["logprob"].tolist(), time.perf_counter()
        advanced: dict[RequestOutput, None] = {}
        for row, sequence in step.outputs:
            if sequence.output.finish_reason:  # It stopped after this step was launched: drop the surplus.
                continue
            if sequence.num_computed == len(sequence.tokens):  # No later step is drawing for it.
                sequence.pending = -1
            if not sequence.output.token_ids and sequence.output.index == 0:
                self.stats.count_prompt(sequence.request)
            if reason := sequence.append(tokens[row], logprobs[row], now):
                self._finish(sequence, reason)
            advanced[sequence.request] = None
        return list(advanced)

    def _finish(self, sequence: Sequence, reason: str) -> None:
        sequence.finish(reason)
        self.scheduler.remove(sequence)
        if sequence.request.finished:
            del self._live[sequence.request]
