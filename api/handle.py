"""A submitted request, as threads and coroutines wait for it, stream it and cancel it."""

import asyncio
import contextlib
import threading
from collections import deque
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


@dataclass(eq=False)
class _Stream:
    """One reader of a request."""

    wake: Callable[[], object]
    changed: deque[int] = field(default_factory=deque)
    """The continuations that it has to look at, so that it need not look at all `n`."""
    seen: dict[int, Mark] = field(default_factory=dict)


class RequestHandle:
    """Wait with `result()` or `await`. Stream with `for` or `async for`.

    A waiter or a stream that is interrupted, cancelled or abandoned cancels the request.
    """

    def __init__(
        self, cancel: Callable[["RequestHandle"], None], output: RequestOutput | None = None
    ) -> None:
        self.refused = False
        """The request has failed by itself, and the others go on."""
        self.keeps_alive: object = None
        """Its `LLM`, which would shut down if it were collected."""
        self._cancel = cancel
        self._ended = threading.Event()
        self._streams: list[_Stream] = []
        self._error: BaseException | None = None
        self._output = output
        # The client changes the output in place. Readers go by these marks, which it sets between steps.
        self._marks: dict[int, Mark] = {}

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def output(self) -> RequestOutput:
        """As it is now. Another thread is still filling it, unless the request is `done`."""
        assert self._output, "a request that was refused has no output"
        return self._output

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
        changed = threading.Event()
        with self._streaming(changed.set) as stream:
            while True:
                changed.clear()
                done = self.done
                yield from self._news(stream)
                if done:
                    break
                changed.wait()
        self.result()

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        with self._streaming(lambda: loop.call_soon_threadsafe(changed.set)) as stream:
            while True:
                changed.clear()
                done = self.done
                for delta in self._news(stream):
                    yield delta
                if done:
                    break
                await changed.wait()
        self.result()

    def mark(self, output: RequestOutput, index: int) -> None:
        """For the client: this continuation has grown or ended. `publish` follows, once for all."""
        self._output, one = output, output.outputs[index]
        self._marks[index] = len(one.text), len(one.token_ids), one.finish_reason
        for stream in tuple(self._streams):
            stream.changed.append(index)

    def publish(self, *, finished: bool) -> None:
        if finished:
            self._ended.set()
        if self._streams:
            self._notify()

    def fail(self, error: BaseException, *, refused: bool = False) -> None:
        """For the client: the request has failed by itself, which is `refused`, or the executor has."""
        self._error, self.refused = error, refused
        self._ended.set()
        self._notify()

    def _notify(self) -> None:
        for stream in tuple(self._streams):
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                stream.wake()

    @contextlib.contextmanager
    def _streaming(self, wake: Callable[[], object]) -> Iterator[_Stream]:
        self._streams.append(stream := _Stream(wake))
        stream.changed.extend(list(self._marks))
        try:
            yield stream
        finally:
            self._streams.remove(stream)
            self.cancel()

    def _news(self, stream: _Stream) -> Iterator[Delta]:
        for index in sorted({stream.changed.popleft() for _ in range(len(stream.changed))}):
            mark, last = self._marks[index], stream.seen.get(index, (0, 0, None))
            if mark != last and self._output:
                stream.seen[index], one = mark, self._output.outputs[index]
                yield Delta(index, one.text[last[0] : mark[0]], one.token_ids[last[1] : mark[1]], mark[2])
