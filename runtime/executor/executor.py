"""The executor: orders in, updates out."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.device import device_name
from llmctl.runtime.executor.guidance import Guidance
from llmctl.runtime.executor.messages import Cancel, Ended, Order, Submit, Update
from llmctl.runtime.executor.requests import Drawn, Requests
from llmctl.runtime.executor.results import Sampled
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.executor.stats import Stats
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import SamplePlan, plan_edits, plan_scores
from llmctl.runtime.scheduler.scheduler import Scheduler
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llmctl.runtime.scheduler.masks import Masks


class Executor:
    """One thread runs it: it hands over orders, and calls `step` while the executor `has_work`."""

    def __init__(self, runner: Runner, plan: MemoryPlan, tokenizer: Tokenizer | None = None) -> None:
        self.runner, self._setup = runner, runner.setup
        self.scheduler, self.stats = Scheduler(runner.setup.limits, runner.setup.options, plan), Stats()
        devices, name = runner.setup.num_devices, device_name(runner.setup.device)
        self.device_name, self.closed = f"{devices} x {name}" if devices > 1 else name, False
        self.observe_logits: Callable[[int, int, torch.Tensor], None] | None = None
        """For a caller in this thread: gets a request's id, a position, and the logits from there on."""
        self.guidance = Guidance(runner.setup, tokenizer)
        self._requests = Requests(runner.setup, plan, self.scheduler, self.guidance)
        self._in_flight: tuple[Drawn, Sampled] | None = None
        self._unsampled: tuple[Drawn, SamplePlan, Masks | None] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._requests.unfinished or self._in_flight or self._unsampled)

    def step(self) -> Update:
        """Launch a forward pass, read the step before while it runs, and then launch its sampling.

        So the device has work while the host does its own, and sampling knows every earlier token.
        If grammars' masks are still under way, it returns meanwhile, and the next call launches the sampling.
        """
        update = Update()
        if self.guidance.compiling:
            idle = not (
                self._in_flight or self._unsampled or self.scheduler.running or self.scheduler.waiting
            )
            self._requests.queue_compiled(update, wait=idle)
        try:
            self._sample(update)
            if scheduled := self.scheduler.schedule():
                self.runner.forward(scheduled[0])
            self._collect(update)
            if scheduled:
                *_, masks = self._unsampled = self._plan_sampling(*scheduled)
                if self._setup.options.disable_overlap_scheduler or self.scheduler.awaits(*scheduled):
                    self._sample(update)
                    self._collect(update)
                elif not (masks and masks.is_under_way):
                    self._sample(update)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"the {self.device_name} ran out of memory during a step, perhaps because another program "
                "took some: lower runtime.kv_cache_config.free_gpu_memory_fraction"
            ) from error
        return self._with_events(update)

    def handle(self, order: Order) -> Update:
        update = Update()
        if isinstance(order, Submit):
            try:
                self._submit(order)
            except InputError as error:
                update.ended.append(Ended(order.request_id, str(error)))
        elif not isinstance(order, Cancel):
            self.scheduler.cache.forget()
        elif order.index is not None:
            self._requests.end_output(order.request_id, order.index)
        elif self._requests.end(order.request_id):
            update.ended.append(Ended(order.request_id))
        return self._with_events(update)

    def cancel_all(self) -> Update:
        return Update(
            ended=[Ended(each) for each in list(self._requests.unfinished) if self._requests.end(each)]
        )

    def close(self) -> None:
        """Release the device's memory."""
        if not self.closed:
            self.closed, self._in_flight, self._unsampled = True, None, None
            self.guidance.close()
            self.runner.close()

    def _submit(self, order: Submit) -> None:
        if order.adapter:
            if not self.runner.backend.takes_adapters:
                raise InputError(
                    "the engine's plans take no LoRA adapters; build it with build.enable_lora=true, "
                    "or use the torch back end"
                )
            self.scheduler.adapters.require_fit(order.adapter)
        self._requests.add(order)

    def _plan_sampling(
        self, step: Step, sequences: list[Sequence]
    ) -> tuple[Drawn, SamplePlan, "Masks | None"]:
        self.stats.count_step(step)
        if self.observe_logits and step.scored:
            chunks = self.runner.logits()[step.num_draws :].split(step.counts[step.scored].tolist())
            for row, logits in zip(step.scored, chunks, strict=True):
                sequence = sequences[row]
                if not sequence.finished and len(new := logits[sequence.num_scored - step.starts[row] :]):
                    self.observe_logits(sequence.request_id, sequence.num_scored, new)
        scored, speculation = plan_scores(step, sequences), self.scheduler.speculation
        turn, proposal = speculation.settle(step) if speculation else (None, None)
        masks = self.guidance.start_masks(step, sequences)
        edited = plan_edits(step, sequences, self._setup.checkpoint.config.vocab_size)
        plan = SamplePlan(edited, [rows for _, rows in scored], proposal=proposal)
        outputs = {sequence: row for row, sequence in enumerate(sequences) if sequence.num_in_flight}
        drafts = {row: (step.drafts[row], rows) for row, rows in step.draft_rows().items()}
        return Drawn(outputs, drafts, [sequence for sequence, _ in scored], turn), plan, masks

    def _sample(self, update: Update) -> None:
        if self._unsampled:
            (drawn, plan, masks), self._unsampled = self._unsampled, None
            if masks:
                plan.masked, failed = masks.finish()
                for sequence, why in failed.items():
                    self._requests.fail(sequence.request_id, f"the grammar can't be followed: {why}", update)
            self._in_flight = drawn, self.runner.sample(plan)

    def _collect(self, update: Update) -> None:
        if self._in_flight:
            (drawn, sampled), self._in_flight = self._in_flight, None
            results = sampled.read()
            if self.scheduler.speculation and drawn.turn:
                self.scheduler.speculation.read(drawn.turn, results.lanes, results.time)
            self._requests.advance(drawn, results, update)

    def _with_events(self, update: Update) -> Update:
        update.cache_events = self.scheduler.cache.events.take()
        return update
