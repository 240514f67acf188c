"""Streaming an answer: server-sent events, and the client's going away."""

from starlette.types import Receive

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # For nginx.
]
DONE = b"data: [DONE]\n\n"


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


async def disconnected(receive: Receive) -> None:
    """Returns once the client has gone, or has all of its answer."""
    while (await receive())["type"] != "http.disconnect":
        pass
