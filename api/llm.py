"""`LLM`: a model, quantized and built if need be, and running."""

import collections
import logging
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from llmctl.api import pipeline
from llmctl.api.arguments import resolve_arguments
from llmctl.api.driver import Driver
from llmctl.api.handle import Delta, FailedOutput, RequestHandle
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.folder import LIMITS
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.progress import progress
from llmctl.runtime.scheduler.request import CompletionOutput, LoRARequest, RequestOutput, SamplingParams
from llmctl.runtime.text.tokenizer import Message, Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt`, `prompt_token_ids` (also `input_ids`) or `messages`."""
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | list[LoRARequest | None] | None
Request = tuple[Prompt, SamplingParams | None] | tuple[Prompt, SamplingParams | None, LoRARequest | None]


class LLM:
    """A running engine. Any number of threads and coroutines may use it at once.

    `model` is a hub name, a model's folder or an engine's folder. `recipe` is a file, a shipped name or a
    `Recipe`. `options` are a recipe's keys, or the keys of its `build` and `runtime` sections.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        recipe: str | Path | Recipe | None = None,
        extra_options: str | Path | None = None,
        **options: Any,
    ) -> None:
        resolved, opened = resolve_arguments(model, recipe, extra_options, options)
        self._start(pipeline.engine_for(resolved, opened), resolved)

    @classmethod
    def from_engine(cls, engine: Engine, recipe: Recipe | None = None) -> Self:
        """Start an engine that is open already."""
        llm = cls.__new__(cls)
        llm._start(engine, recipe or engine.recipe)
        return llm

    def _start(self, engine: Engine, recipe: Recipe) -> None:
        executor = engine.start(recipe)
        self._engine, self._recipe = engine, recipe
        self.tokenizer: Tokenizer | None = executor.tokenizer
        self.backend: str = executor.backend_name
        self._window = 4 * executor.setup.limits.max_batch_size
        self._adapters = executor.adapters
        self._driver = Driver(executor)
        self._close = weakref.finalize(self, self._driver.close)

    @property
    def args(self) -> Recipe:
        """A copy of the resolved recipe. Its `build` is the engine's, whatever limits `runtime` sets."""
        build = self._engine.recipe.build
        build.tensor_parallel_size = self._recipe.build.tensor_parallel_size
        return self._recipe.model_copy(update={"build": build}, deep=True)

    def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> RequestHandle:
        """Start one request and return at once. If it is refused, its handle raises the InputError."""
        try:
            if not isinstance(sampling_params, SamplingParams | None):
                raise InputError(f"sampling_params must be a SamplingParams, not {sampling_params!r}")
            # The caller's thread reads the adapter, so that no step waits for a file.
            adapter = None if lora_request is None else self._adapters.get(lora_request)
            handle = self._driver.submit(
                self._token_ids(prompt), sampling_params or SamplingParams(), _text(prompt), adapter
            )
        except InputError as error:
            handle = RequestHandle(lambda handle: None)
            handle.fail(error, refused=True)
        handle.keeps_alive = self
        return handle

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[Delta]:
        """One request's text as it comes. Leaving the loop cancels the request."""
        yield from self.submit(prompt, sampling_params, lora_request=lora_request)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        use_tqdm: bool = True,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them, in order, for several.

        One prompt that is refused raises. Among several it fails alone, as a `FailedOutput`; but an adapter
        that is given for all of them and can't be read raises.
        """
        if not isinstance(lora_request, list | tuple | None):
            self._adapters.get(lora_request)
        items: Any = prompts if isinstance(prompts, str | Mapping) else _listed(prompts)
        if not isinstance(items, list) or (items and isinstance(items[0], Integral)):
            ((params, lora),) = _each(1, sampling_params=sampling_params, lora_request=lora_request)
            return self.submit(items, params, lora_request=lora).result()
        options = _each(len(items), sampling_params=sampling_params, lora_request=lora_request)
        outputs: list[RequestOutput] = []
        with progress("Generating", len(items), show=use_tqdm) as advance:
            for output in self.generate_each((item, *own) for item, own in zip(items, options, strict=True)):
                if isinstance(output, FailedOutput):
                    logger.warning("prompts[%d] was refused: %s", len(outputs), output.error)
                outputs.append(output)
                advance(1)
        return outputs

    def generate_each(self, requests: Iterable[Request]) -> Generator[RequestOutput, None, None]:
        """Outputs in the order of the requests, which are read only a few batches ahead."""
        running: collections.deque[tuple[Prompt, RequestHandle]] = collections.deque()
        try:
            for prompt, params, *lora in requests:
                running.append((prompt, self.submit(prompt, params, lora_request=next(iter(lora), None))))
                while running and (len(running) > self._window or running[0][1].done):
                    yield _outcome(*running.popleft())
            while running:
                yield _outcome(*running.popleft())
        finally:
            for _, handle in running:
                handle.cancel()

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
    ) -> Any:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        several = bool(messages) and not isinstance(messages[0], Mapping | str)
        prompts = [
            {"messages": conversation, "chat_template_kwargs": chat_template_kwargs}
            for conversation in (messages if several else [messages])
        ]
        return self.generate(
            prompts if several else prompts[0], sampling_params, lora_request=lora_request, use_tqdm=use_tqdm
        )

    def get_kv_cache_events(self) -> list[dict[str, Any]]:
        """The blocks that the cache has stored and removed since the last call."""
        if not self._recipe.runtime.kv_cache_config.event_buffer_max_size:
            raise InputError("no cache events are kept; set kv_cache_config.event_buffer_max_size")
        return self._driver.take_cache_events()

    def save(self, folder: str | Path) -> Path:
        """Write the engine for `LLM(folder)` to open, with its build limits and this LLM's settings."""
        runtime = self._recipe.runtime.model_copy(update=dict.fromkeys(LIMITS))
        recipe = self._recipe.model_copy(update={"runtime": runtime})
        return pipeline.save_engine(self._engine, recipe, Path(folder)).folder

    def shutdown(self) -> None:
        """Cancel what still runs, and free the model and its cache. Calling it again does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _token_ids(self, prompt: Any) -> Sequence[int]:
        if isinstance(prompt, Mapping):
            keys = [key for key in ("prompt_token_ids", "input_ids", "messages", "prompt") if key in prompt]
            if not keys:
                raise InputError(
                    "a prompt that is a mapping needs `prompt`, `prompt_token_ids` or `messages`"
                )
            if keys[0] == "messages":
                return self._need_tokenizer().chat(
                    prompt["messages"], **prompt.get("chat_template_kwargs") or {}
                )
            prompt = prompt[keys[0]]
        return self._need_tokenizer().encode(prompt) if isinstance(prompt, str) else _listed(prompt)

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{self._recipe.model} has no tokenizer; give token ids (`input_ids`), not text")
        return self.tokenizer


def _listed(items: Any) -> list[Any]:
    if isinstance(items, bytes) or not isinstance(items, Iterable):
        raise InputError(f"a prompt is text or a list of token ids, not {items!r:.60}")
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _each(count: int, **arguments: Any) -> Iterator[tuple[Any, Any]]:
    """Each prompt's arguments, which are given once for all or in a list."""
    lists = {
        name: given if isinstance(given, list | tuple) else [given] * count
        for name, given in arguments.items()
    }
    for name, given in lists.items():
        if len(given) != count:
            raise InputError(f"{len(given)} {name} for {count} prompts; give one, or one for each")
    return zip(*lists.values(), strict=True)


def _text(prompt: Prompt) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _outcome(prompt: Prompt, handle: RequestHandle) -> RequestOutput:
    try:
        return handle.result()
    except InputError as error:
        if not handle.refused:
            raise
        return FailedOutput(
            -1, [], [CompletionOutput(0, finish_reason="error")], _text(prompt), error=str(error)
        )
