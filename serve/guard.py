"""What a request must pass before anything reads it: the API key, and the limit on its size."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmctl.serve.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20


class Guard:
    """ASGI middleware. Starlette's own limit on bodies answers in plain text, which clients can't parse."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            return await refusal.response()(scope, receive, send)
        room = MAX_BODY_BYTES

        async def receive_within_limit() -> Message:
            nonlocal room
            message = await receive()
            if (room := room - len(message.get("body", b""))) < 0:
                raise _too_large()
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self._key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._key.encode()):
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return _too_large() if int(headers.get("content-length", 0)) > MAX_BODY_BYTES else None


def _too_large() -> ApiError:
    return ApiError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB, the limit; send less")
