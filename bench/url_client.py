"""Sending a workload to an OpenAI-compatible server, and noting when its tokens came."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from llmctl.bench.timed_run import Run, collector_paused
from llmctl.bench.workload import Workload
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.host.descriptors import raise_descriptor_limit
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput
from llmctl.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SECONDS_TO_CONNECT, SECONDS_OF_SILENCE = 30, 3600


class BodyRefused(InputError):
    """The server has found fault with what a request holds."""


class Listed(msgspec.Struct):
    """An entry of /v1/models."""

    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[Listed]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**24)]
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class UrlClient:
    url: str
    """Up to and including /v1."""
    api_key: str | None = field(repr=False)
    tells_cached_tokens: bool = False
    tokenizer: Tokenizer | None = None
    """If there is one, prompts are sent as its text, and not as token ids."""
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def at(cls, url: str, api_key: str | None) -> "UrlClient":
        """The URL may end before /v1, with it, or with /v1/completions."""
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment or "@" in parts.netloc:
            raise InputError(
                "--url must look like http://127.0.0.1:8000, with no query or password; see --api-key"
            )
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return cls(base if base.endswith("/v1") else f"{base}/v1", api_key)

    def models(self) -> list[Listed]:
        async def fetch() -> list[Listed]:
            async with self._session() as session, self._answer(session, "models", None) as response:
                return msgspec.json.decode(await response.read(), type=_Listing).data

        return asyncio.run(fetch())

    def run(self, model: str, workload: Workload, advance: Callable[[int], None] = lambda count: None) -> Run:
        """Run the workload to its end. The first request that fails raises."""
        raise_descriptor_limit()
        with collector_paused():
            return asyncio.run(self._run(model, workload, advance))

    async def _run(self, model: str, workload: Workload, advance: Callable[[int], None]) -> Run:
        total, schedule = len(workload), workload.arrivals
        prompts = workload.prompts
        if tokenizer := self.tokenizer:  # The text of random ids has other tokens, and mostly more.
            texts = map(tokenizer.decode, prompts)
            prompts = [
                tokenizer.encode(text, add_special_tokens=False)[: len(ids)]
                for text, ids in zip(texts, prompts, strict=True)
            ]
        bodies = [
            _body(model, tokenizer.decode(ids) if tokenizer else ids, params)
            for ids, params in zip(prompts, workload.sampling_params(), strict=True)
        ]
        requests = [RequestOutput(at, ids, [CompletionOutput(0)]) for at, ids in enumerate(prompts)]
        arrivals, places = [0.0] * total, asyncio.Semaphore(workload.config.concurrency or total)

        async def send(index: int) -> None:
            await self._stream(session, bodies[index], requests[index], workload.output_lengths[index])
            places.release()
            advance(1)

        try:
            async with self._session() as session, asyncio.TaskGroup() as group:
                start = time.perf_counter()
                for index in range(total):
                    if schedule and (wait := start + schedule[index] - time.perf_counter()) > 0:
                        await asyncio.sleep(wait)
                    await places.acquire()
                    arrivals[index] = start + schedule[index] if schedule else time.perf_counter()
                    group.create_task(send(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return Run(start, arrivals, requests, peak_batch=0)

    async def _stream(
        self, session: aiohttp.ClientSession, body: bytes, request: RequestOutput, wanted: int
    ) -> None:
        output, usage = request.outputs[0], None
        async with self._answer(session, "completions", body) as response:
            rest = b""
            async for data in response.content.iter_any():
                now = time.perf_counter()
                *lines, rest = (rest + data).split(b"\n")
                for chunk in _chunks(lines):
                    if chunk.error:
                        raise LlmctlError(f"a request to {self.url} failed: {chunk.error!s:.500}")
                    if chunk.choices:
                        output.token_times.append(now)
                        output.finish_reason = chunk.choices[0].finish_reason or output.finish_reason
                    usage = chunk.usage or usage
        if not output.finish_reason:
            raise LlmctlError(f"an answer of {self.url} ended with no finish_reason, or was not a stream")
        self._count(request, usage, wanted)

    def _count(self, request: RequestOutput, usage: _Usage | None, wanted: int) -> None:
        """Give the request a time for each token, whether a chunk held several tokens or none."""
        times = request.outputs[0].token_times
        if usage is None:
            self._warn_once("The server sends no usage, so each chunk counts as one token")
        count = max(1, usage.completion_tokens if usage else min(len(times), wanted))
        if usage and count != wanted:
            self._warn_once("The server does not keep to ignore_eos and max_tokens, so output lengths differ")
        times[count - 1 :] = times[-1:] if count > 1 else times[:1]
        times += times[-1:] * (count - len(times))
        if usage and (details := usage.prompt_tokens_details) and details.cached_tokens is not None:
            request.cached_tokens, self.tells_cached_tokens = details.cached_tokens, True

    def _session(self) -> aiohttp.ClientSession:
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json", **key},
            timeout=aiohttp.ClientTimeout(sock_connect=SECONDS_TO_CONNECT, sock_read=SECONDS_OF_SILENCE),
        )

    @contextlib.asynccontextmanager
    async def _answer(
        self, session: aiohttp.ClientSession, path: str, body: bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, method = f"{self.url}/{path}", "POST" if body else "GET"
        try:
            async with session.request(method, url, data=body, allow_redirects=False) as response:
                if (status := response.status) != 200:
                    said = (await response.content.read(500)).decode(errors="replace")
                    remedy = {401: "; give --api-key", 429: "; lower --concurrency"}.get(status, "")
                    kind = InputError if status < 500 and status != 429 else LlmctlError
                    kind = BodyRefused if status in (400, 422) else kind
                    raise kind(f"{url} answered {status}: {said}{remedy}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LlmctlError(f"{url} does not answer ({error}); see that the server is running") from None
        except msgspec.DecodeError as error:
            raise LlmctlError(f"the answer of {url} is not in OpenAI's format: {error}") from None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _body(model: str, prompt: list[int] | str, params: SamplingParams) -> bytes:
    """It names the filters too, since a server would fill in the model's defaults."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": params.max_tokens,
        "temperature": params.effective_temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if params.effective_temperature:
        body |= {"top_p": params.top_p or 1.0, "top_k": params.top_k or -1, "seed": params.seed}
    return msgspec.json.encode(body)


def _chunks(lines: list[bytes]) -> Iterator[_Chunk]:
    for line in lines:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield _decode_chunk(data)
