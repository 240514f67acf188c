"""One replica: the whole server of one engine, with calls from Ray in place of a port."""

import asyncio
import gc
import os
import sys
from collections.abc import AsyncIterator, Sequence

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from llmctl.serve.executor_process import ExecutorProcess
from llmctl.serve.options import Served

SECONDS_BETWEEN_PARTS = 0.05
"""A message costs far more in Ray than on a socket, so after its first token a stream is sent in batches."""


class Replica:
    async def __init__(self, served: Served, is_local: bool) -> None:  # type: ignore[misc]
        if is_local:
            _keep_to_loopback()
        self._process = ExecutorProcess(served)
        from llmctl.serve.app import create_app  # Only now, so that both processes import torch at once.
        from llmctl.serve.model import Model

        model = Model(served, self._process.wait_until_ready())
        self._app, self._executor = create_app(model, api_key=None), model.executor
        await self._executor.connect(self._process.connection)
        self._executor.listening.add_done_callback(self._die)
        gc.freeze()

    async def answer(self, scope: Scope, body: bytes, keys: Sequence[bytes]) -> AsyncIterator[list[Message]]:
        """The ASGI messages of the response, some at a time. `keys` are for the router."""
        inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": body})
        running = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        running.add_done_callback(lambda _: outbox.put_nowait({"type": "http.response.body", "body": b""}))
        try:
            messages = [await outbox.get(), await outbox.get()]
            while messages[-1].get("more_body"):
                yield messages
                await asyncio.wait([running], timeout=SECONDS_BETWEEN_PARTS)
                parts = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                messages = [{**parts[-1], "body": b"".join(part["body"] for part in parts)}]
            yield messages
            await asyncio.wait([running])
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def metrics(self) -> list[Metric]:
        name = serve.get_replica_context().replica_id.unique_id
        families = list(self._executor.metrics.registry.collect())
        for family in families:
            family.samples = [
                each._replace(labels={**each.labels, "replica": name}) for each in family.samples
            ]
        return families

    async def ping(self) -> None:
        """Shows that it runs."""

    def _die(self, listening: asyncio.Task[None]) -> None:
        """At once: a health check would leave Ray sending requests here until its next turn."""
        if not listening.cancelled():
            print(f"error: {self._process.failure()}", file=sys.stderr, flush=True)
            os._exit(1)


def _keep_to_loopback() -> None:
    """Serve opens a gRPC port on every interface for each replica, and has no setting for that."""
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, address: server.add_insecure_port("127.0.0.1:0")
