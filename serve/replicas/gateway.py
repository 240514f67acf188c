"""`llmctl serve --replicas`: the port and its guards in this process, and each engine in Ray Serve."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import uvloop
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.types import Receive, Scope, Send

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.store import value_digest
from llmctl.serve.errors import HANDLERS, ApiError, queue_full
from llmctl.serve.events import DONE, disconnected, event
from llmctl.serve.guard import Guard
from llmctl.serve.listener import Listener
from llmctl.serve.options import HttpOptions, Served
from llmctl.serve.replicas import cluster
from llmctl.serve.replicas.affinity import prefix_keys

logger = logging.getLogger(__name__)

SECONDS_TO_ASK = 5
"""For /health and /metrics, which ask every replica."""


def serve_replicas(
    served: Served, opened: Engine | None, http: HttpOptions, count: int, announce: Callable[[str], None]
) -> None:
    cluster.require_ray()
    with closing(Listener(http)) as listener, cluster.connected(served.recipe, opened, count) as resources:
        from ray import serve

        from llmctl.serve.replicas.replica import Replica

        recipe = served.recipe
        capacity = (recipe.runtime.max_batch_size or recipe.build.max_batch_size) + served.max_queue
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        deployment = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options=resources,
            max_ongoing_requests=capacity + 1,  # So that it is the replica that refuses, with its 429.
            max_queued_requests=count * capacity,
            max_constructor_retry_count=3,
            health_check_period_s=2,
            request_router_config={"request_router_class": "llmctl.serve.replicas.router.PrefixRouter"},
            logging_config=quiet,
        )
        # After a kill, the next server on this port replaces the application that is left behind.
        name = f"llmctl-{value_digest([socket.gethostname(), listener.url])}"
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=quiet)
        logger.info("Starting %d replicas", count)
        try:
            try:
                application = deployment.bind(served, is_local=not cluster.address_to_join())
                gateway = Gateway(serve.run(application, name=name, route_prefix=None))
            except RuntimeError as error:
                logger.debug("%s", error)
                raise LlmctlError("the replicas did not start; their errors are above") from None
            uvloop.run(listener.run(gateway.app(http.api_key), announce, gateway.close))
        finally:
            serve.delete(name)


class Gateway:
    def __init__(self, handle: Any) -> None:
        self._handle, self._answer = handle, handle.options(method_name="answer", stream=True)
        self._relays: set[asyncio.Task[None]] = set()
        self._closed = "the server is shutting down"

    def app(self, api_key: str | None) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=HANDLERS)
        app.add_middleware(Guard, api_key=api_key)

        @app.get("/health")
        async def health() -> dict[str, Any]:
            if not (answers := await self._ask_all("ping")):
                raise ApiError(503, "no replica is running")
            return {"status": "ok", "replicas": len(answers)}

        @app.get("/metrics")
        async def metrics() -> Response:
            merged = _Merged(family for each in await self._ask_all("metrics") for family in each)
            return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)

        app.mount("", self._forward)
        return app

    def close(self, reason: str) -> None:
        self._closed = reason
        for relay in self._relays:
            relay.cancel()

    async def _ask_all(self, method: str) -> list[Any]:
        """The answers of the replicas that are alive."""
        asked = self._handle.broadcast(method)
        try:
            answers = await asked.results_async(timeout_s=SECONDS_TO_ASK, return_exceptions=True)
        except Exception as error:  # There is none, and Ray has several ways to say so.
            logger.debug("No replica answers: %r", error)
            return []
        return [answer for answer in answers if not isinstance(answer, Exception)]

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        from ray.exceptions import RayError
        from ray.serve.exceptions import BackPressureError, RayServeException

        body, has_started = await Request(scope, receive).body(), False
        plain = {key: scope[key] for key in ("type", "method", "path", "query_string")}
        plain["headers"] = [header for header in scope["headers"] if header[0] == b"content-type"]
        answer = self._answer.remote(plain, body, keys=prefix_keys(body))

        async def pass_on() -> None:
            nonlocal has_started
            async for messages in answer:
                has_started = True
                for message in messages:
                    await send(message)
                if not messages[-1].get("more_body"):
                    return

        self._relays.add(relay := asyncio.create_task(pass_on()))
        watcher = asyncio.create_task(disconnected(receive))
        watcher.add_done_callback(lambda _: relay.cancel())
        try:
            return await relay
        except asyncio.CancelledError:
            answer.cancel()
            error = ApiError(503, self._closed)
        except BackPressureError:
            error = queue_full()
        except (RayError, RayServeException):
            error = ApiError(503, "the replica that had this request has died; send it again")
        finally:
            watcher.cancel()
            self._relays.discard(relay)
        if not has_started:
            raise error
        await send({"type": "http.response.body", "body": event(error.body()) + DONE})


class _Merged:
    """Prometheus wants all of a metric's samples together."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families: dict[str, Metric] = {}
        for family in families:
            if (first := self._families.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
