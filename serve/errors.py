"""Errors in the shape of OpenAI's, with its statuses."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llmctl.recipes.errors import InputError

MAX_MESSAGE_CHARACTERS = 2000
"""A message may quote the request."""


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:MAX_MESSAGE_CHARACTERS], headers)
        self.param, self.code = param, code

    def body(self) -> bytes:
        """In ASCII, since a request's text need not be valid Unicode."""
        status = self.status_code
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else None
        kind = kind or "invalid_request_error"
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def response(self) -> Response:
        return Response(self.body(), self.status_code, self.headers, "application/json")


def queue_full() -> ApiError:
    message = "the server's queue is full; try again shortly"
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    if isinstance(error, ClientDisconnect):
        return ApiError(499, "the client has gone")
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    return ApiError(500, "the server has failed on this request; its log says why")


async def _answer(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


HANDLERS: dict[Any, Any] = dict.fromkeys(
    (HTTPException, RequestValidationError, ClientDisconnect, InputError, Exception), _answer
)


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {problem['ctx']['error']}")
    param = ".".join(f"{part!s:.100}" for part in problem["loc"][1:])
    if not param and problem["type"] != "value_error":
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {message}" if param else message, param=param or None)
