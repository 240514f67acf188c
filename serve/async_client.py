"""The event loop's link to the executor's process."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from llmctl.runtime.executor import wire
from llmctl.runtime.executor.client import Client
from llmctl.runtime.executor.messages import Cancel, Ended, Order, Submit, Update
from llmctl.runtime.parallel.link import HEADER, Kind
from llmctl.runtime.scheduler.request import RequestOutput
from llmctl.serve.errors import ApiError, queue_full
from llmctl.serve.messages import Load
from llmctl.serve.metrics import Metrics

Opened = tuple[RequestOutput, Submit]


@dataclass(eq=False)
class Generation:
    """The work of one HTTP request. Its choices are numbered through its prompts' outputs.

    Nothing is queued for its reader, who only learns which outputs have grown. So a slow one costs no memory.
    """

    arrival: float = field(default_factory=time.perf_counter)
    requests: list[RequestOutput] = field(default_factory=list)
    num_unfinished: int = 0
    """Of its requests."""
    error: ApiError | None = None
    changed: set[int] = field(default_factory=set)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    async def news(self) -> list[int]:
        """The choices that have grown or ended since the last call, once there are any."""
        await self.has_news.wait()
        if self.error:
            raise self.error
        self.has_news.clear()
        changed, self.changed = sorted(self.changed), set()
        return changed

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.has_news.set()


class AsyncClient:
    def __init__(self, client: Client, capacity: int) -> None:
        """`capacity` is the most sequences that may be open, from their arrival until they are answered."""
        self._client, self._capacity, self._num_open = client, capacity, 0
        self._running: dict[int, tuple[Generation, int]] = {}
        """By request id, with the number of its first choice."""
        self.metrics = Metrics(self._num_unfinished)
        self.closed: str | None = None
        """Why it takes no more requests."""

    async def connect(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection.dup())
        self.listening = asyncio.create_task(self._listen(reader))
        """Ends if the executor does."""

    @contextlib.contextmanager
    def admit(self, num_sequences: int) -> Iterator[Generation]:
        """Hold a place in the queue. Whatever still runs at the end is cancelled."""
        if num_sequences > self._capacity:
            raise ApiError(
                400,
                f"the request asks for {num_sequences:,} choices, and the batch and the queue together hold "
                f"{self._capacity:,}; lower n, or send fewer prompts",
            )
        if self._num_open + num_sequences > self._capacity:
            self.metrics.refused.inc()
            raise queue_full()
        self._num_open += num_sequences
        generation = Generation()
        try:
            yield generation
        finally:
            self._num_open -= num_sequences
            self.cancel(generation)

    def submit(self, generation: Generation, opened: list[Opened], adapter: str | None) -> None:
        if self.closed:
            generation.fail(ApiError(503, self.closed))
        if generation.error:
            self.discard(opened)
            raise generation.error
        for number, (request, order) in enumerate(opened):
            generation.requests.append(request)
            self._running[request.request_id] = generation, number * len(request.outputs)
            self._send(order, adapter)
        generation.num_unfinished = len(opened)

    def discard(self, opened: list[Opened]) -> None:
        """Forget requests that have been opened, and will not be submitted."""
        self._client.apply(Update(ended=[Ended(request.request_id) for request, _ in opened]))

    def cancel(self, generation: Generation) -> None:
        unfinished = [each.request_id for each in generation.requests if each.request_id in self._running]
        for request_id in unfinished:
            self._send(Cancel(request_id))
        self._apply(Update(ended=list(map(Ended, unfinished))))

    def close(self, reason: str) -> None:
        """Fail every request, now and from now on."""
        self.closed = self.closed or reason
        for generation, _ in self._running.values():
            generation.fail(ApiError(503, self.closed))

    def _send(self, order: Order, adapter: str | None = None) -> None:
        if not self._writer.is_closing():
            payload = wire.encode((order, adapter))
            self._writer.write(HEADER.pack(Kind.STEP, len(payload)) + payload)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                _, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                update, load = wire.decode(await reader.readexactly(size), tuple[Update, Load])
                self.metrics.count_update(load, len(update.tokens))
                self._apply(update)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._writer.close()
            self.close("the executor has stopped; the server's log says why")

    def _apply(self, update: Update) -> None:
        changes = self._client.apply(update)
        for order in changes.orders:
            self._send(order)
        for request, index in zip(changes.requests, changes.indices, strict=True):
            generation, first = self._running[request.request_id]
            generation.changed.add(first + index)
            generation.has_news.set()
        for request, error in changes.ended.items():
            generation, _ = self._running.pop(request.request_id)
            generation.num_unfinished -= 1
            self.metrics.count_request(request, generation.arrival)
            if error:
                generation.fail(ApiError(400, error))

    def _num_unfinished(self) -> int:
        requests = map(self._client.__getitem__, self._running)
        return sum(not output.finish_reason for request in requests for output in request.outputs)
