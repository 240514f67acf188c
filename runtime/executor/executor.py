"""The executor: requests in, tokens out."""

import time
from collections import abc
from dataclasses import dataclass
from typing import Any

import torch

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.backends.device import device_name
from llmctl.runtime.executor.beams import BeamSearch
from llmctl.runtime.executor.cache_tensors import cache_dtype
from llmctl.runtime.executor.intake import Intake
from llmctl.runtime.executor.runner import Launch, Runner
from llmctl.runtime.executor.stats import Stats
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.lora.library import AdapterLibrary
from llmctl.runtime.scheduler.drafting import Draft
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.request import RequestOutput, SamplingParams
from llmctl.runtime.scheduler.scheduler import Scheduler
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.tokenizer import Tokenizer


@dataclass(slots=True)
class InFlight:
    number: int
    launch: Launch
    outputs: list[tuple[int, Sequence]]
    """The rows whose draw is an output token, and whose."""
    drafts: dict[int, tuple[Draft, int]]
    """By row, with the row of the draft's first draw."""

    @property
    def is_awaited(self) -> bool:
        """Whether the next step depends on what the host makes of this one."""
        return any(each.drafter or each.search or each.params.penalizes for _, each in self.outputs)


class Executor:
    """One thread drives it: `submit` requests, then call `step` while it `has_work`."""

    def __init__(self, runner: Runner, memory_plan: MemoryPlan, tokenizer: Tokenizer | None = None) -> None:
        self.setup, self.memory_plan, self.tokenizer = runner.setup, memory_plan, tokenizer
        self.backend_name, self.device_name = runner.backend.name, device_name(self.setup.device)
        if self.setup.num_devices > 1:
            self.device_name = f"{self.setup.num_devices} x {self.device_name}"
        self.cache_dtype = cache_dtype(self.setup)
        self.scheduler, self.stats = Scheduler(self.setup, memory_plan), Stats()
        self.adapters = AdapterLibrary(self.setup.checkpoint, self.setup.options.peft_cache)
        self.observe_logits: abc.Callable[[RequestOutput, int, torch.Tensor], None] | None = None
        """Gets each chunk of a request with `prompt_logprobs`: its first position, and its logits."""
        self._runner, self._intake, self._closed = runner, Intake(self.setup, tokenizer), False
        self._in_flight: InFlight | None = None
        self._live: dict[RequestOutput, list[Sequence]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._live or self._in_flight)

    def step(self) -> list[RequestOutput]:
        """Schedule, launch, collect. Returns the requests that got a token.

        With overlap, what is collected is the step before, so the device has work while the host reads it.
        """
        scheduled = self.scheduler.schedule()
        earlier, launched = self._in_flight, self._launch(*scheduled) if scheduled else None
        advanced = self._collect(earlier) if earlier else {}
        self._in_flight = launched
        if launched and (self.setup.options.disable_overlap_scheduler or launched.is_awaited):
            advanced |= self._collect(launched)
            self._in_flight = None
        return list(advanced)

    def submit(
        self, prompt_ids: abc.Sequence[int], params: SamplingParams, adapter: Adapter | None = None
    ) -> RequestOutput:
        """Queue a request, with an adapter from `adapters`. Its output is cut off at `max_seq_len`."""
        if self._closed:
            raise LlmctlError("the engine has been shut down")
        if adapter:
            if not self._runner.backend.takes_adapters:
                raise InputError(
                    "the engine's plans take no LoRA adapters; build it with build.enable_lora=true, "
                    "or use the torch back end"
                )
            self.scheduler.adapters.require_fit(adapter)
        outputs = self._intake.sequences(prompt_ids, params, adapter)
        sequences = outputs[0].search.beams if outputs[0].search else outputs
        if not self.scheduler.blocks.can_ever_fit(sequences[0]):
            beams = f" in each of {params.beam_width} beams" if params.beam_width > 1 else ""
            raise InputError(
                f"the request may reach {outputs[0].max_len} tokens{beams}, but the cache holds "
                f"{self.memory_plan.cache_tokens} (bound by {self.memory_plan.bound}); "
                "lower its max_tokens, or allow a larger cache"
            )
        for sequence in sequences:
            self.scheduler.add(sequence)
        self._live[outputs[0].request] = outputs
        return outputs[0].request

    def cancel(self, request: RequestOutput) -> None:
        """End a request now, keeping what it has produced."""
        for sequence in self._live.get(request, ()):
            if sequence.search:
                self._stop_beams(sequence.search)
            if not sequence.output.finish_reason:
                self._finish(sequence, "cancelled")

    def reset_prefix_cache(self) -> None:
        for pool in self.scheduler.blocks.pools:
            pool.forget()

    def take_cache_events(self) -> list[dict[str, Any]]:
        """The cache's events since the last call. Any thread may call this."""
        return self.scheduler.blocks.events.take()

    def close(self) -> None:
        """Cancel every request, and release the device's memory."""
        if not self._closed:
            for request in list(self._live):
                self.cancel(request)
            self._closed, self._in_flight = True, None
            self.adapters.clear()
            self._runner.close()

    def _launch(self, step: Step, sequences: list[Sequence]) -> InFlight:
        try:
            launch = self._runner.launch(step)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"the {self.device_name} ran out of memory during a step, perhaps because another program "
                "took some: lower runtime.kv_cache_config.free_gpu_memory_fraction"
            ) from error
        self.stats.count_step(step)
        if step.scored and launch.logits is not None:
            counts = step.counts[step.scored].tolist()
            for row, logits in zip(step.scored, launch.logits[step.num_draws :].split(counts), strict=True):
                self._score(sequences[row].request, int(step.starts[row]), logits)
        drafts, first_draw = {}, len(sequences)
        for row, draft in step.drafts.items():
            drafts[row] = draft, first_draw
            first_draw += len(draft.tokens)
        outputs = [(row, sequence) for row, sequence in enumerate(sequences) if sequence.pending >= 0]
        if not any(sequence.search for _, sequence in outputs):
            launch.logits = None
        return InFlight(self.scheduler.num_steps - 1, launch, outputs, drafts)

    def _score(self, request: RequestOutput, start: int, logits: torch.Tensor) -> None:
        scores = request.prompt_logprobs
        assert scores is not None
        logits, start = logits[len(scores) - start :], len(scores)  # After a preemption, some are known.
        if self.observe_logits and len(logits):
            self.observe_logits(request, start, logits)
        targets = torch.tensor(
            request.prompt_token_ids[start + 1 : start + 1 + len(logits)], dtype=torch.int64
        )
        for rows, wanted in zip(
            logits[: len(targets)].split(64), targets.to(logits.device).split(64), strict=True
        ):
            scores += rows.float().log_softmax(1).gather(1, wanted[:, None])[:, 0].tolist()

    def _collect(self, step: InFlight) -> dict[RequestOutput, None]:
        draws = step.launch.draws()
        tokens, logprobs, now = draws["token"].tolist(), draws["logprob"].tolist(), time.perf_counter()
        advanced: dict[RequestOutput, None] = {}
        searches: dict[BeamSearch, dict[Sequence, int]] = {}
        for row, sequence in step.outputs:
            if sequence.output.finish_reason:  # It stopped after this step was launched: drop the surplus.
                continue
            if sequence.drawn_in == step.number:  # No later step is drawing for it.
                sequence.pending = -1
            advanced[sequence.request] = None
            if sequence.search:
                searches.setdefault(sequence.search, {})[sequence] = row
                continue
            for draw in (
                self._verify(sequence, row, tokens, *step.drafts[row]) if row in step.drafts else (row,)
            ):
                if reason := sequence.append(tokens[draw], logprobs[draw], now):
                    self._finish(sequence, reason)
                    break
        for search, rows in searches.items():
            assert step.launch.logits is not None
            self._advance_beams(search, step.launch.logits[[rows[beam] for beam in search.beams]], now)
        return advanced

    def _verify(self, sequence: Sequence, row: int, tokens: list[int], draft: Draft, first: int) -> list[int]:
        """The draws that are output tokens: the sequence's own, and one after each right guess."""
        assert sequence.drafter
        draws = tokens[first : first + len(draft.tokens)]
        sequence.drafter.learn(tokens[row], draws)
        return [row, *(first + index for index in draft.accepted(tokens[row], draws))]

    def _advance_beams(self, search: BeamSearch, logits: torch.Tensor, now: float) -> None:
        parents = search.beams
        if children := search.advance(logits, now):
            self.scheduler.branch(parents, children)
            return
        self._stop_beams(search)
        for sequence, best in zip(self._live[parents[0].request], search.finished, strict=False):
            reasons = list(map(sequence.append, best.token_ids, best.logprobs, search.times))
            self._finish(sequence, reasons[-1] or "length")

    def _stop_beams(self, search: BeamSearch) -> None:
        for beam in search.beams:
            beam.finish("cancelled")
            self.scheduler.remove(beam)

    def _finish(self, sequence: Sequence, reason: str) -> None:
        sequence.finish(reason)
        self.scheduler.remove(sequence)
        if sequence.request.finished:
            del self._live[sequence.request]
