"""The endpoints of one engine."""

import asyncio
from typing import Any

from fastapi import FastAPI, Response
from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from llmctl import __version__
from llmctl.serve.errors import HANDLERS, ApiError
from llmctl.serve.guard import Guard
from llmctl.serve.model import Model
from llmctl.serve.protocol.requests import ChatCompletion, Completion, Detokenize, Tokenize
from llmctl.serve.responses import GenerationResponse


def create_app(model: Model, api_key: str | None) -> FastAPI:
    """It has no pages of documentation, since FastAPI's would load scripts from other hosts."""
    app = FastAPI(
        title="llmctl",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=HANDLERS,
        responses={"4XX": {"description": "Refused"}, 503: {"description": "The executor has stopped"}},
    )
    app.add_middleware(Guard, api_key=api_key)
    may_stream: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}

    @app.post("/v1/completions", responses=may_stream)
    async def complete(body: Completion) -> Response:
        return GenerationResponse(model, body)

    @app.post("/v1/chat/completions", responses=may_stream)
    async def chat(body: ChatCompletion) -> Response:
        return GenerationResponse(model, body)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": list(map(model.describe, model.served.names))})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return _json(model.describe(model.find(name)))

    @app.post("/tokenize")
    async def tokenize(body: Tokenize) -> Response:
        return _json(await asyncio.to_thread(model.tokenize, body))

    @app.post("/detokenize")
    async def detokenize(body: Detokenize) -> Response:
        return _json(await asyncio.to_thread(model.detokenize, body))

    @app.get("/health")
    async def health() -> Response:
        if model.executor.closed:
            raise ApiError(503, model.executor.closed)
        return _json({"status": "ok"})

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(generate_latest(model.executor.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _json(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")
