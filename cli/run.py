"""`llmctl run`."""

import collections
import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmctl.cli import options
from llmctl.recipes.errors import InputError

if TYPE_CHECKING:
    from llmctl.api.llm import LLM
    from llmctl.runtime.scheduler.request import LoRARequest, RequestOutput, SamplingParams

    Request = tuple[dict[str, Any], SamplingParams, LoRARequest | None]

logger = logging.getLogger(__name__)


def _sampling(flag: str, metavar: str | None, description: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=description, rich_help_panel="Sampling")


def run(
    prompts: Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="Texts to continue.")] = None,
    recipe: options.RecipeOption = None,
    engine: options.EngineOption = None,
    model: options.ModelOption = None,
    backend: options.BackendOption = None,
    overrides: options.SetOption = None,
    extra_options: options.ExtraOptionsOption = None,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input", metavar="FILE", help="A prompt a line, or JSONL, JSON, CSV, Parquet. - is stdin."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make each prompt a user's turn in a chat.")] = False,
    max_tokens: Annotated[
        int | None, _sampling("--max-tokens", "N", "The most tokens to add. Default: 32.")
    ] = None,
    temperature: Annotated[
        float | None, _sampling("--temperature", "T", "0, the default, is greedy.")
    ] = None,
    top_p: Annotated[float | None, _sampling("--top-p", "P", "Sample from the likeliest share P.")] = None,
    top_k: Annotated[int | None, _sampling("--top-k", "K", "Sample from the K likeliest tokens.")] = None,
    min_p: Annotated[
        float | None, _sampling("--min-p", "P", "Drop tokens below P times the likeliest.")
    ] = None,
    stop: Annotated[list[str] | None, _sampling("--stop", "S", "End before this text. Repeatable.")] = None,
    stop_token_ids: Annotated[
        list[int] | None, _sampling("--stop-token-id", "ID", "End at this token. Repeatable.")
    ] = None,
    seed: Annotated[int | None, _sampling("--seed", "N", "Make sampling repeatable.")] = None,
    n: Annotated[int | None, _sampling("-n", "N", "Continuations for each prompt.")] = None,
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", None, "Go on past the end-of-text token.")] = False,
    logprobs: Annotated[bool, _sampling("--logprobs", None, "With --json: each new token's.")] = False,
    prompt_logprobs: Annotated[
        bool, _sampling("--prompt-logprobs", None, "With --json: each prompt token's.")
    ] = False,
    min_tokens: Annotated[int | None, _sampling("--min-tokens", "N", "No end token before so many.")] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("--repetition-penalty", "X", "Above 1, discourage tokens seen so far.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _sampling("--presence-penalty", "X", "Lower the logits of tokens in the output.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _sampling("--frequency-penalty", "X", "The same, for each time that they are.")
    ] = None,
    beam_width: Annotated[int, _sampling("--beam-width", "N", "Search N beams; -n of them are printed.")] = 1,
    length_penalty: Annotated[
        float | None, _sampling("--length-penalty", "X", "Higher favours longer beams. Default: 1.")
    ] = None,
    cache_priority: Annotated[
        int | None, _sampling("--cache-priority", "N", "0 to 100: how long cached blocks are kept.")
    ] = None,
    lora: Annotated[
        Path | None, typer.Option("--lora", metavar="DIR", help="A PEFT adapter, for prompts that name none.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Continue prompts, building the engine first if need be. Greedy unless told otherwise."""
    flags = locals()
    from llmctl.api import pipeline
    from llmctl.api.arguments import expecting_adapters
    from llmctl.api.llm import LLM
    from llmctl.runtime.checkpoint.peft_config import PeftConfig
    from llmctl.runtime.scheduler.request import SamplingParams

    if lora is not None:
        PeftConfig.read(lora := lora.expanduser())
    if (logprobs or prompt_logprobs) and not as_json:
        raise InputError("log-probabilities are printed only as JSON; add --json")
    names = [field.name for field in dataclasses.fields(SamplingParams)]
    params = SamplingParams(**{name: flags[name] for name in names if flags.get(name) is not None})
    chosen, opened = options.select_recipe(recipe, engine, model, backend, overrides, extra_options)
    options.meet_ranks(chosen, opened)
    if beam_width > chosen.build.max_beam_width:
        raise InputError(
            f"--beam-width is {beam_width}, but build.max_beam_width is {chosen.build.max_beam_width}; "
            f"build with --set build.max_beam_width={beam_width}"
        )

    with _gather(prompts or [], input_file) as (count, adapted, given):
        chosen = expecting_adapters(chosen, opened) if lora or adapted else chosen
        requests = (
            _request(prompt, params, lora, chat=chat, own_length=max_tokens is None) for prompt in given
        )
        with LLM.from_engine(pipeline.engine_for(chosen, opened), chosen) as llm:
            if count == 1 and params.n == 1 and not as_json:
                _stream(llm, *next(requests))
            else:
                _print_all(llm, requests, count, as_json)


@contextlib.contextmanager
def _gather(texts: list[str], file: Path | None) -> Iterator[tuple[int, bool, Iterator[dict[str, Any]]]]:
    from llmctl.api.prompts import checked_prompts

    if bool(texts) == bool(file):
        raise InputError("give prompts as arguments or with --input FILE" + (", not both" if texts else ""))
    if file:
        with checked_prompts(Path("/dev/stdin") if str(file) == "-" else file) as checked:
            yield checked
    else:
        yield len(texts), False, ({"where": f"prompt {n}", "prompt": text} for n, text in enumerate(texts, 1))


def _request(
    prompt: dict[str, Any], params: "SamplingParams", lora: Path | None, *, chat: bool, own_length: bool
) -> "Request":
    from llmctl.runtime.scheduler.request import LoRARequest

    if chat and "prompt" in prompt:
        prompt.setdefault("messages", [{"role": "user", "content": prompt["prompt"]}])
    if own_length and "max_tokens" in prompt:
        params = dataclasses.replace(params, max_tokens=prompt["max_tokens"])
    folder = prompt.get("lora", lora)
    return prompt, params, LoRARequest(str(folder), 0, folder) if folder else None


def _stream(llm: "LLM", prompt: dict[str, Any], params: "SamplingParams", lora: "LoRARequest | None") -> None:
    try:
        for delta in llm.stream(prompt, params, lora_request=lora):
            ids = "".join(f"{token} " for token in delta.token_ids)
            print(delta.text if llm.tokenizer else ids, end="", flush=True)
    except InputError as error:
        raise InputError(f"{prompt['where']}: {error}") from error
    print()


def _print_all(llm: "LLM", requests: "Iterable[Request]", count: int, as_json: bool) -> None:
    from llmctl.api.handle import FailedOutput
    from llmctl.runtime.host.progress import progress

    running: collections.deque[dict[str, Any]] = collections.deque()

    def noted() -> "Iterator[Request]":
        for request in requests:
            running.append(request[0])
            yield request

    refused = 0
    with progress("Generating", count, show=count > 1 and not sys.stdout.isatty()) as advance:
        for output in llm.generate_each(noted()):
            prompt = running.popleft()
            line = _as_json(prompt, output)
            if isinstance(output, FailedOutput):
                refused, line["error"] = refused + 1, output.error
                logger.error("%s: %s", prompt["where"], output.error)
            print(json.dumps(line) if as_json else _as_text(line, bool(llm.tokenizer)), flush=True)
            advance(1)
    if refused:
        raise InputError(f"{refused} of {count} prompts could not be run")


def _as_json(prompt: dict[str, Any], output: "RequestOutput") -> dict[str, Any]:
    keys = ("text", "token_ids", "finish_reason", "logprobs")
    outputs = [
        {key: getattr(one, key) for key in keys if getattr(one, key) is not None} for one in output.outputs
    ]
    line = {"prompt": prompt.get("prompt"), "outputs": outputs}
    if line["prompt"] is None:
        line |= {key: prompt[key] for key in ("input_ids", "messages") if key in prompt}
    if output.prompt_logprobs is not None:
        line["prompt_logprobs"] = output.prompt_logprobs
    return line


def _as_text(line: dict[str, Any], has_text: bool) -> str:
    asked = line["messages"][-1]["content"] if "messages" in line else line.get("input_ids", line["prompt"])
    answers = [one["text"] if has_text else " ".join(map(str, one["token_ids"])) for one in line["outputs"]]
    if len(answers) > 1:
        answers = [f"[{number}] {answer}" for number, answer in enumerate(answers, 1)]
    return "\n".join([f"> {asked}", *answers, ""])
