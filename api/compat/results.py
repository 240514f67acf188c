"""Outputs that behave as the other tools' do."""

import dataclasses
from collections import Counter
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from llmctl.api.compat.logprobs import LogprobShaper
from llmctl.api.handle import Delta, RequestHandle
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput


def _fields_of(output: RequestOutput) -> dict[str, Any]:
    return {each.name: getattr(output, each.name) for each in dataclasses.fields(RequestOutput)}


class SoleOutput(RequestOutput):
    """The output of one prompt. It also reads as a list of itself, which is what vLLM returns."""

    @classmethod
    def of(cls, output: RequestOutput) -> Self:
        return cls(**_fields_of(output))

    def __getitem__(self, index: int) -> Self:
        return [self][index]

    def __len__(self) -> int:
        return 1


@dataclass(slots=True)
class StreamedOutput(CompletionOutput):
    """A continuation as far as it has been read, and what the last read added."""

    text_diff: str = ""
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs_diff: list[Any] = field(default_factory=list)


class GenerationResult(RequestOutput):
    """A running request, which is also its own output. That changes only as it is read.

    Read it whole with `result()` or `await`. `for` and `async for` yield it after each token if it is
    streaming, and else once it has ended.
    """

    outputs: list[StreamedOutput]  # type: ignore[assignment]

    def __init__(self, handle: RequestHandle, shaper: LogprobShaper, *, streaming: bool) -> None:
        source = handle.output
        outputs = [StreamedOutput(index) for index in range(len(source.outputs))]
        super().__init__(source.request_id, source.prompt_token_ids, list(outputs), source.prompt)
        self._handle, self._shaper, self._streaming = handle, shaper, streaming
        self._available, self._ended = Counter[int](), set[int]()
        self._last: StreamedOutput | None = None
        self._has_prompt = False
        # Kept, since a handle cancels its request when a loop over it is dropped.
        self._deltas, self._async_deltas = iter(handle), aiter(handle)

    def result(self, timeout: float | None = None) -> Self:
        """Wait for the end. After a TimeoutError the request still runs."""
        for source in self._handle.result(timeout).outputs:
            self._read(source.index, len(source.token_ids), ended=True)
        self._last = None
        return self

    async def aresult(self) -> Self:
        await self._handle
        return self.result()

    def abort(self) -> None:
        """End the request. It keeps what it has, with the finish reason `cancelled`."""
        self._handle.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Self]:
        if not self._streaming:
            yield self.result()
            return
        yield from self._steps(None)
        for delta in self._deltas:
            yield from self._steps(delta)

    async def __aiter__(self) -> AsyncIterator[Self]:
        if not self._streaming:
            yield await self
            return
        for step in self._steps(None):
            yield step
        async for delta in self._async_deltas:
            for step in self._steps(delta):
                yield step

    def _steps(self, delta: Delta | None) -> Iterator[Self]:
        """One for each token that has come and is still unread, however far the executor has run ahead."""
        if delta:
            self._available[delta.index] += len(delta.token_ids)
            if delta.finish_reason:
                self._ended.add(delta.index)
        for index in [delta.index] if delta else list(self._available):
            shown, total, ended = self.outputs[index], self._available[index], index in self._ended
            while not shown.finish_reason and (shown.length < total or ended):
                if self._last:
                    self._last.text_diff, self._last.token_ids_diff, self._last.logprobs_diff = "", [], []
                count, self._last = min(shown.length + 1, total), shown
                self._read(index, count, ended=ended and count == total)
                yield self

    def _read(self, index: int, count: int, *, ended: bool) -> None:
        request = self._handle.output
        source, shown = request.outputs[index], self.outputs[index]
        if shown.finish_reason:
            return
        if not self._has_prompt:
            self._has_prompt = True
            self._shaper.fill_prompt(request, self)
            self.prompt_top_logprobs, self.cached_tokens = request.prompt_top_logprobs, request.cached_tokens
        new = slice(shown.length, count)
        shown.text_diff = source.text[len(shown.text) : None if ended else source.text_ends[count - 1]]
        shown.token_ids_diff = source.token_ids[new]
        shown.text += shown.text_diff
        shown.token_ids += shown.token_ids_diff
        if (logprobs := self._shaper.of_output(source, new)) is not None:
            shown.logprobs_diff, shown.logprobs = logprobs, (shown.logprobs or []) + logprobs
            shown.cumulative_logprob = sum(logprobs, shown.cumulative_logprob or 0.0)
        if ended:
            for each in dataclasses.fields(source):
                if each.name not in ("text", "token_ids", "logprobs", "prompt_logprobs"):
                    setattr(shown, each.name, getattr(source, each.name))
