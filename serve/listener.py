"""The port, and uvicorn on it from the first request to the end of the drain."""

import asyncio
import gc
import ipaddress
import logging
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.descriptors import raise_descriptor_limit
from llmctl.serve.options import HttpOptions

logger = logging.getLogger(__name__)

SECONDS_UNREAD = 60
"""After which a client that takes none of its answer is disconnected, and gives up its place in the queue."""
SECONDS_IDLE = 75
"""Longer than load balancers keep a connection, so that they never send on one that is closing."""


class Listener:
    """It binds at once, so that a port in use is found before the model loads, but listens only in `run`."""

    def __init__(self, options: HttpOptions) -> None:
        self._options = options
        self._server: uvicorn.Server | None = None
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                options.host, options.port, type=socket.SOCK_STREAM
            )[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"can't listen on {options.host} port {options.port}: {getattr(error, 'strerror', error)}; "
                "choose another --host or --port"
            ) from None
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SECONDS_UNREAD)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not (options.api_key or ipaddress.ip_address(host).is_loopback):
            logger.warning("Whoever can reach %s can use the model; --api-key restricts that", self.url)

    async def run(
        self, app: ASGIApp, announce: Callable[[str], None], give_up: Callable[[str], None]
    ) -> None:
        """Serve until `stop` or a signal, which is raised again once the requests have drained.

        If that takes too long, `give_up` is told why, and must fail those that are left.
        """
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=SECONDS_IDLE,
            timeout_graceful_shutdown=self._options.drain_seconds + 2,
        )
        server = self._server = uvicorn.Server(config)

        async def limit_drain() -> None:
            while not server.should_exit:
                await asyncio.sleep(0.1)
            logger.info("Stopping: open requests have %d s to finish", self._options.drain_seconds)
            await asyncio.sleep(self._options.drain_seconds)
            give_up("the server is shutting down")

        raise_descriptor_limit()
        gc.freeze()  # A full collection would otherwise walk all that is imported, and stall every stream.
        self._socket.listen(config.backlog)
        limiting = asyncio.create_task(limit_drain())
        # Once uvicorn has taken over the signals, which it does before it first waits.
        asyncio.get_running_loop().call_soon(announce, self.url)
        try:
            await server.serve([self._socket])
        finally:
            limiting.cancel()

    def stop(self) -> None:
        if self._server:
            self._server.should_exit = True

    def close(self) -> None:
        self._socket.close()
