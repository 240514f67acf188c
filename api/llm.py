"""`LLM`: a model, quantized and built if need be, and running."""

import collections
import copy
import logging
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from llmctl.api import pipeline
from llmctl.api.arguments import resolve_arguments
from llmctl.api.compat.llm_args import RunningArgs
from llmctl.api.compat.logprobs import reshaped
from llmctl.api.compat.methods import BorrowedMethods, choose_tokenizer, prompts_or_inputs
from llmctl.api.compat.results import SoleOutput
from llmctl.api.handle import Delta, FailedOutput, RequestHandle
from llmctl.api.prompt_encoder import Prompt, PromptEncoder, split_prompts, text_of_prompt
from llmctl.api.thread_client import ThreadClient
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.folder import LIMITS
from llmctl.runtime.engine import Engine
from llmctl.runtime.engine.engine import TokenizerChoice
from llmctl.runtime.host.progress import progress
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import CompletionOutput, LoRARequest, RequestOutput
from llmctl.runtime.text.tokenizer import Message, Tokenizer

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | list[LoRARequest | None] | None
Request = tuple[Prompt, SamplingParams | None] | tuple[Prompt, SamplingParams | None, LoRARequest | None]


class LLM(BorrowedMethods):
    """A running engine. Any number of threads and coroutines may use it at once.

    `model` is a hub name, a model's folder or an engine's folder. `recipe` is a file, a shipped name or a
    `Recipe`. `options` are a recipe's keys, those of its `build` and `runtime` sections, or the keywords
    of TensorRT-LLM's and vLLM's `LLM`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        tokenizer: Any = None,
        *,
        skip_tokenizer_init: bool = False,
        recipe: str | Path | Recipe | None = None,
        extra_options: str | Path | None = None,
        **options: Any,
    ) -> None:
        resolved, opened = resolve_arguments(model, recipe, extra_options, options)
        chosen = choose_tokenizer(tokenizer, resolved, skip=skip_tokenizer_init)
        self._start(pipeline.engine_for(resolved, opened), resolved, chosen)

    @classmethod
    def from_engine(cls, engine: Engine, recipe: Recipe | None = None) -> Self:
        """Start an engine that is open already."""
        llm = cls.__new__(cls)
        llm._start(engine, recipe or engine.recipe)
        return llm

    def _start(self, engine: Engine, recipe: Recipe, tokenizer: TokenizerChoice = "own") -> None:
        executor = engine.start(recipe, tokenizer=tokenizer)
        self._engine, self._recipe, self._limits = engine, recipe, executor.setup.limits
        self.tokenizer: Tokenizer | None = executor.tokenizer
        self.backend: str = executor.backend_name
        limits, vocab_size = executor.setup.limits, engine.checkpoint.config.vocab_size
        self._encoder = PromptEncoder(self.tokenizer, recipe.model, limits.max_seq_len, vocab_size)
        self._window = 4 * limits.max_batch_size
        self._adapters = executor.adapters
        self._client = ThreadClient(executor)
        self._close = weakref.finalize(self, self._client.close)

    @property
    def args(self) -> RunningArgs:
        """A copy of the resolved recipe. Its `build` is the engine's, whatever limits `runtime` sets."""
        build = self._engine.recipe.build
        build.tensor_parallel_size = self._recipe.build.tensor_parallel_size
        return RunningArgs.of(
            self._recipe.model_copy(update={"build": build}), self._engine.checkpoint, self._limits
        )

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
                raise InputError(f"sampling_params must be a SamplingParams, not {sampling_params!r:.60}")
            # The caller's thread reads the adapter, so that no step waits for a file.
            adapter = None if lora_request is None else self._adapters.get(lora_request)
            params = copy.copy(sampling_params) or SamplingParams()  # The caller may change it.
            whole = params.truncate_prompt_tokens is not None
            ids = self._encoder.encode(prompt, add_special_tokens=params.add_special_tokens, whole=whole)
            reply = self._encoder.reply(prompt, ids)
            handle = self._client.submit(ids, params, text_of_prompt(prompt), adapter, reply)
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
        prompts: Prompt | Iterable[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        inputs: Prompt | Iterable[Prompt] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them, in order, for several.

        One prompt that is refused raises. Among several it fails alone, as a `FailedOutput`; but an adapter
        that is given for all of them and can't be read raises.
        """
        if not isinstance(lora_request, list | tuple | None):
            self._adapters.get(lora_request)
        items, is_single = split_prompts(prompts_or_inputs(prompts, inputs))
        if is_single:
            ((params, lora),) = _each(1, sampling_params=sampling_params, lora_request=lora_request)
            output = self.submit(items[0], params, lora_request=lora).result()
            return SoleOutput.of(reshaped(output, params, self.tokenizer))
        options = list(_each(len(items), sampling_params=sampling_params, lora_request=lora_request))
        outputs: list[RequestOutput] = []
        with progress("Generating", len(items), show=use_tqdm) as advance:
            for output in self.generate_each((item, *own) for item, own in zip(items, options, strict=True)):
                if isinstance(output, FailedOutput):
                    logger.warning("prompts[%d] was refused: %s", len(outputs), output.error)
                outputs.append(reshaped(output, options[len(outputs)][0], self.tokenizer))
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
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: Loras = None,
        use_tqdm: bool = True,
    ) -> Any:
        """`generate` for one conversation or a list of them, through the model's chat template.

        The options are those of `transformers`' `apply_chat_template`, except that `add_generation_prompt`
        is on unless the final message is continued. `tool_choice` and `parallel_tool_calls` are OpenAI's.
        Each output's `message` has its reasoning, its content and its tool calls.
        """
        options = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "documents": documents,
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        several = isinstance(messages, Sequence) and any(isinstance(each, list | tuple) for each in messages)
        prompts = [{"messages": each, **options} for each in (messages if several else [messages])]
        return self.generate(
            prompts if several else prompts[0], sampling_params, lora_request=lora_request, use_tqdm=use_tqdm
        )

    def get_kv_cache_events(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """The blocks that the cache has stored and removed since the last call. Any `timeout` is met."""
        if not self._recipe.runtime.kv_cache_config.event_buffer_max_size:
            raise InputError("no cache events are kept; set kv_cache_config.event_buffer_max_size")
        return self._client.take_cache_events()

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


def _outcome(prompt: Prompt, handle: RequestHandle) -> RequestOutput:
    try:
        return handle.result()
    except InputError as error:
        if not handle.refused:
            raise
        return FailedOutput(
            -1, [], [CompletionOutput(0, finish_reason="error")], text_of_prompt(prompt), error=str(error)
        )
