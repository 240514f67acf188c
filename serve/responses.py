"""The answer to a completion or a chat: one JSON object, or server-sent events."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from llmctl.serve.async_client import Generation
from llmctl.serve.choices import ChatChoice, Choice, CompletionChoice
from llmctl.serve.errors import ApiError
from llmctl.serve.events import DONE, HEADERS, disconnected, event
from llmctl.serve.model import Model
from llmctl.serve.protocol.requests import ChatCompletion, Generate, StreamOptions


class GenerationResponse(Response):
    """It runs the request too, so that the work ends when the answer does, however that ends."""

    def __init__(self, model: Model, body: Generate) -> None:
        super().__init__()
        self._model, self._body = model, body
        self._choice: Callable[..., Choice] = CompletionChoice
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatCompletion):
            self._choice, prefix = ChatChoice, "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model.find(body.model),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model, body = self._model, self._body
        with model.executor.admit(len(body.prompts) * body.n) as generation:
            watcher = asyncio.create_task(self._cancel_on_disconnect(generation, receive))
            try:
                await model.submit(generation, body)
                choices = [
                    self._choice(model, body, request, number * body.n + index)
                    for number, request in enumerate(generation.requests)
                    for index in range(body.n)
                ]
                if body.stream:
                    return await self._stream(generation, choices, send)
                while generation.num_unfinished or generation.error:
                    await generation.news()
                whole = await asyncio.to_thread(self._whole, generation, choices)
                await Response(whole, media_type="application/json")(scope, receive, send)
            finally:
                watcher.cancel()

    async def _cancel_on_disconnect(self, generation: Generation, receive: Receive) -> None:
        await disconnected(receive)
        generation.fail(ApiError(499, "the client has gone"))
        self._model.executor.cancel(generation)

    def _whole(self, generation: Generation, choices: list[Choice]) -> bytes:
        taken = [choice.take() for choice in choices]
        return encode({**self._head, "choices": taken, "usage": self._usage(generation)})

    async def _stream(self, generation: Generation, choices: list[Choice], send: Send) -> None:
        """The status waits for the first token, so that what the executor refuses is still a 400."""
        options = self._body.stream_options or StreamOptions()
        head: dict[str, Any] = {**self._head, "usage": None} if options.include_usage else self._head
        events = await self._next_events(generation, choices, head, options)
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        try:
            while generation.num_unfinished or generation.has_news.is_set():
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await self._next_events(generation, choices, head, options)
            if options.include_usage:
                events += event(encode({**head, "choices": [], "usage": self._usage(generation)}))
        except ApiError as error:
            events = event(error.body())
        await send({"type": "http.response.body", "body": events + DONE})

    async def _next_events(
        self, generation: Generation, choices: list[Choice], head: dict[str, Any], options: StreamOptions
    ) -> bytes:
        changed = await generation.news()
        if options.continuous_usage_stats:
            head = {**head, "usage": self._usage(generation)}
        return b"".join([event(encode({**head, "choices": [choices[index].take()]})) for index in changed])

    def _usage(self, generation: Generation) -> dict[str, Any]:
        requests = generation.requests
        prompt = sum(len(request.prompt_token_ids) for request in requests)
        outputs = [output for request in requests for output in request.outputs]
        completion = 0 if self._body.most_tokens == 0 else sum(len(output.token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in requests)},
        }
