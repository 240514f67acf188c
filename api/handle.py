"""A submitted request, as threads and coroutines wait for it, stream it and cancel it."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from llmctl.runtime.scheduler.request import RequestOutput


@dataclass(frozen=True, slots=True)
class Delta:
    """What is new in one continuation."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None


@dataclass(slots=True, eq=False)
class FailedOutput(RequestOutput):
    """In the place of a request that has failed. Its one continuation is empty, and ends in `error`."""

    error: str = ""


Mark = tuple[int, int, str | None]
"""How far a continuation has come: characters, tokens and the finish reason."""


@dataclass
class _Seen:
    """How far one stream has read."""

    count: int = 0
    marks: dict[int, Mark] = field(default_factory=dict)


class RequestHandle:
    """Wait with `result()` or `await`. Stream with `for` or `async for`.

    A waiter or a stream that is interrupted, cancelled or abandoned cancels the request.
    """

    def __init__(self, cancel: Callable[["RequestHandle"], None]) -> None:
        self.refused = False
        """The request has failed by itself, and the others go on."""
        self.keeps_alive: object = None
        """Its `LLM`, which would shut down if it were collected."""
        self._cancel = cancel
        self._ended = threading.Event()
        self._listeners: list[Callable[[], object]] = []
        self._error: BaseException | None = None
        self._output: RequestOutput | None = None
        # The client changes the output in place. Readers go by this log of where it has got to.
        self._marks: list[tuple[int, Mark]] = []

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        """End the request. It keeps what it has, with the finish reason `cancelled`."""
        if not self.done:
            self._cancel(self)

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The finished output. After a TimeoutError the request still runs."""
        try:
            ended = self._ended.wait(timeout)
        except BaseException:
            self.cancel()
            raise
        if not ended:
            raise TimeoutError(f"the request has not ended after {timeout} s")
        if self._error:
            raise self._error
        assert self._output
        return self._output

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        async def wait() -> RequestOutput:
            async for _ in self:
                pass
            return self.result()

        return wait().__await__()

    def __iter__(self) -> Generator[Delta, None, None]:
        changed, seen = threading.Event(), _Seen()
        with self._listening(changed.set):
            while True:
                changed.clear()
                done = self.done
                yield from self._news(seen)
                if done:
                    break
                changed.wait()
        self.result()

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        changed, seen, loop = asyncio.Event(), _Seen(), asyncio.get_running_loop()
        with self._listening(lambda: loop.call_soon_threadsafe(changed.set)):
            while True:
                changed.clear()
                done = self.done
                for delta in self._news(seen):
                    yield delta
                if done:
                    break
                await changed.wait()
        self.result()

    def publish(self, output: RequestOutput, indices: list[int]) -> None:
        """For the client: these of the continuations have grown or ended."""
        self._output = output
        for index in indices:
            one = output.outputs[index]
            self._marks.append((index, (len(one.text), len(one.token_ids), one.finish_reason)))
        if output.finished:
            self._ended.set()
        self._notify()

    def fail(self, error: BaseException, *, refused: bool = False) -> None:
        """For the client: the request has failed by itself, which is `refused`, or the executor has."""
        self._error, self.refused = error, refused
        self._ended.set()
        self._notify()

    def _notify(self) -> None:
        for listener in tuple(self._listeners):
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                listener()

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)
            self.cancel()

    def _news(self, seen: _Seen) -> Iterator[Delta]:
        new = self._marks[seen.count :]
        seen.count += len(new)
        for index, mark in sorted(dict(new).items()):
            last = seen.marks.get(index, (0, 0, None))
            if mark != last and self._output:
                seen.marks[index], one = mark, self._output.outputs[index]
                yield Delta(index, one.text[last[0] : mark[0]], one.token_ids[last[1] : mark[1]], mark[2])
