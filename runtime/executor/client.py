"""The caller's side of the message border: requests become orders, and updates become outputs with text."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from llmctl.runtime.executor.intake import Intake
from llmctl.runtime.executor.messages import Cancel, PromptDelta, Submit, TokenDelta, Update
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.lora.library import AdapterLibrary
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput
from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.message import AssistantMessage
from llmctl.runtime.text.replies.parser import ReplyParser
from llmctl.runtime.text.replies.reply import Reply
from llmctl.runtime.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Changes:
    """What an update did. It holds no object for each token, which would keep the garbage collector busy."""

    requests: list[RequestOutput] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    """Side by side: the outputs that have grown or ended."""
    ended: dict[RequestOutput, str | None] = field(default_factory=dict)
    """The requests that have no output left to finish, each with its error if it has failed."""
    orders: list[Cancel] = field(default_factory=list)
    """For the executor: outputs that have met a stop string, which only the client can see."""

    def add(self, entry: "_Open", index: int) -> None:
        if entry.outputs is entry.request.outputs:
            self.requests.append(entry.request)
            self.indices.append(index)


@dataclass(slots=True)
class _Open:
    request: RequestOutput
    params: SamplingParams
    outputs: list[CompletionOutput]
    """The request's own; or, with `best_of`, those among which they are chosen at the end."""
    unfinished: int
    detokenizers: dict[int, Detokenizer] | None
    """By output, from its first token on. None if no text is wanted."""
    reply: Reply | None = None
    parsers: dict[int, ReplyParser] = field(default_factory=dict)
    """For a chat's outputs, beside their detokenizers."""


class Client:
    """Any thread may `open` requests. One thread applies the updates."""

    def __init__(self, setup: Setup, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.adapters = AdapterLibrary(setup.checkpoint, setup.options.peft_cache, setup.dtype)
        self._intake, self._ids = Intake(setup, tokenizer), count()
        self._open: dict[int, _Open] = {}
        self._events: deque[dict[str, Any]] = deque(
            maxlen=setup.options.kv_cache_config.event_buffer_max_size
        )

    def __getitem__(self, request_id: int) -> RequestOutput:
        """A request that has not ended."""
        return self._open[request_id].request

    def open(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        adapter: Adapter | None,
        reply: Reply | None = None,
    ) -> tuple[RequestOutput, Submit]:
        """The output that updates will fill, and the order to send. Raises InputError for a bad request."""
        if params.truncate_prompt_tokens:
            prompt_ids = prompt_ids[-params.truncate_prompt_tokens :]
        prompt = self._intake.prompt(prompt_ids)
        sampling = self._intake.sampling(params, len(prompt), reply)

        def kept(wanted: object) -> list | None:
            return [] if wanted else None

        outputs = [
            CompletionOutput(
                index,
                logprobs=kept(params.keeps_logprobs),
                top_logprobs=kept(sampling.top_logprobs),
                cumulative_logprob=0.0 if sampling.logprobs or params.beam_width > 1 else None,
            )
            for index in range(params.num_sampled)
        ]
        shown = outputs if len(outputs) == params.n else list(map(CompletionOutput, range(params.n)))
        request = RequestOutput(
            next(self._ids), prompt, shown, prompt_logprobs=kept(sampling.prompt_logprobs)
        )
        request.prompt_top_logprobs = kept(sampling.prompt_logprobs and params.top_logprobs)
        detokenizers: dict | None = {} if params.detokenize and self.tokenizer else None
        if reply and detokenizers is not None:
            for output in outputs:
                output.message = AssistantMessage()
        self._open[request.request_id] = _Open(request, params, outputs, len(outputs), detokenizers, reply)
        return request, Submit(request.request_id, prompt, sampling, adapter)

    def apply(self, update: Update) -> Changes:
        """An update may still speak of what has ended here, since orders take time to arrive."""
        changes = Changes()
        self._events += update.cache_events
        for prompt in update.prompts:
            if entry := self._open.get(prompt.request_id):
                _add_prompt(entry.request, prompt)
        for token in update.tokens:
            if entry := self._open.get(token.request_id):
                self._add_token(entry, token, changes)
        for ended in update.ended:
            if entry := self._open.get(ended.request_id):
                for output in entry.outputs:
                    if not output.finish_reason:
                        changes.add(entry, output.index)
                        self._finish(entry, output, "error" if ended.error else "cancelled", changes)
                changes.ended[entry.request] = ended.error
        return changes

    def take_cache_events(self) -> list[dict[str, Any]]:
        """The KV cache's newest events since the last call. Any thread may call this."""
        return [self._events.popleft() for _ in range(len(self._events))]

    def _add_token(self, entry: _Open, delta: TokenDelta, changes: Changes) -> None:
        output, reason = entry.outputs[delta.index], delta.finish_reason
        if output.finish_reason:
            return
        changes.add(entry, delta.index)
        output.token_ids.append(delta.token_id)
        output.token_times.append(delta.time)
        if output.cumulative_logprob is not None:
            output.cumulative_logprob += delta.logprob
        if output.logprobs is not None:
            output.logprobs.append(delta.logprob)
            if output.top_logprobs is not None:
                output.top_logprobs.append(delta.top or {})
        has_text = reason != "stop"
        if not has_text and delta.token_id in (entry.params.stop_token_ids or ()):
            output.stop_reason, has_text = delta.token_id, entry.params.include_stop_str_in_output
        if entry.detokenizers is not None and has_text:
            detokenizer = entry.detokenizers.get(delta.index) or self._new_detokenizer(entry, delta.index)
            if detokenizer.push(delta.token_id):
                changes.orders.append(Cancel(delta.request_id, delta.index))
                reason = "stop"
            output.text = detokenizer.text
            if entry.reply:
                entry.parsers[delta.index].follow(detokenizer, delta.token_id)
        output.text_ends.append(len(output.text))
        if reason:
            self._finish(entry, output, reason, changes)

    def _new_detokenizer(self, entry: _Open, index: int) -> Detokenizer:
        assert self.tokenizer
        assert entry.detokenizers is not None
        params = entry.params
        detokenizer = entry.detokenizers[index] = Detokenizer(
            self.tokenizer,
            entry.request.prompt_token_ids,
            params.stop_strings,
            skip_special_tokens=params.skip_special_tokens,
            min_tokens=params.min_tokens,
            include_stop=params.include_stop_str_in_output,
        )
        if entry.reply and (message := entry.outputs[index].message):
            entry.parsers[index] = ReplyParser(
                entry.reply,
                message,
                guided=params.guided_decoding is not None,
                skip_special_tokens=params.skip_special_tokens,
            )
        return detokenizer

    def _finish(self, entry: _Open, output: CompletionOutput, reason: str, changes: Changes) -> None:
        if entry.detokenizers and (detokenizer := entry.detokenizers.pop(output.index, None)):
            detokenizer.finish()
            output.text, output.stop_reason = detokenizer.text, detokenizer.stop_string or output.stop_reason
            if entry.reply:
                entry.parsers.pop(output.index).follow(detokenizer, None)
        output.finish_reason = reason
        entry.unfinished -= 1
        if not entry.unfinished:
            del self._open[entry.request.request_id]
            if entry.outputs is not entry.request.outputs:
                _choose_best(entry, changes)
            changes.ended[entry.request] = None


def _choose_best(entry: _Open, changes: Changes) -> None:
    ranked = sorted(entry.outputs, key=lambda output: -(output.cumulative_logprob or 0))
    entry.outputs = entry.request.outputs = ranked[: entry.params.n]
    for index, output in enumerate(entry.outputs):
        output.index = index
        changes.add(entry, index)


def _add_prompt(request: RequestOutput, delta: PromptDelta) -> None:
    request.cached_tokens = delta.cached_tokens
    if request.prompt_logprobs is not None:
        request.prompt_logprobs += delta.logprobs
    if request.prompt_top_logprobs is not None:
        request.prompt_top_logprobs += delta.top
