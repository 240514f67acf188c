"""How `llmctl run` prints its results."""

import itertools
import json
import logging
import math
import sys
from collections.abc import Iterator
from typing import Any

from llmctl.api.handle import FailedOutput
from llmctl.api.prompt_run import PromptRun
from llmctl.api.prompts import Entry
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.progress import progress
from llmctl.runtime.host.terminal import printable
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput

logger = logging.getLogger(__name__)

REFUSED_ECHO_CHARACTERS = 1000


def print_results(run: PromptRun, *, as_json: bool) -> None:
    """One prompt with one continuation is streamed. Others are printed whole, in order."""
    first = next(run.entries)
    if run.total == 1 and run.settings.request(first)[1].n == 1 and not as_json:
        for delta in run.stream(first):
            ids = "".join(f"{token} " for token in delta.token_ids)
            print(_answer(delta.text) if run.llm.tokenizer else ids, end="", flush=True)
        print()
        _warn_if_cut(run, first, [delta.finish_reason])
    else:
        _print_all(run, itertools.chain([first], run.entries), as_json)


def _print_all(run: PromptRun, entries: Iterator[Entry], as_json: bool) -> None:
    refused, has_text = 0, bool(run.llm.tokenizer)
    with progress("Generating", run.total, show=run.total > 1 and not sys.stdout.isatty()) as advance:
        for entry, output in run.outputs(entries):
            if isinstance(output, FailedOutput):
                refused += 1
                logger.error("%s", printable(f"{entry.where}: {output.error}"))
            print(json_line(entry, output) if as_json else _as_text(entry, output, has_text), flush=True)
            _warn_if_cut(run, entry, [one.finish_reason for one in output.outputs])
            advance(1)
    if refused:
        raise InputError(f"{refused} of {run.total} prompts could not be run")


def _warn_if_cut(run: PromptRun, entry: Entry, reasons: list[str | None]) -> None:
    if "length" in reasons and (
        "guided_decoding" in run.settings.flags or "guided_decoding" in entry.sampling
    ):
        logger.warning(
            "%s: the output ends before its grammar does; raise --max-tokens", printable(entry.where)
        )


def json_line(entry: Entry, output: RequestOutput) -> str:
    line = {} if entry.id is None else {"id": entry.id}
    line["prompt"] = entry.prompt.get("prompt")
    line["outputs"] = [
        _given(one, "text", "token_ids", "finish_reason", "logprobs", "top_logprobs") | _message(entry, one)
        for one in output.outputs
    ]
    if line["prompt"] is None:
        line |= {key: entry.prompt[key] for key in ("input_ids", "messages") if key in entry.prompt}
    line |= _given(output, "prompt_logprobs", "prompt_top_logprobs", "error")
    return json.dumps(_finite(line))


def _message(entry: Entry, one: CompletionOutput) -> dict[str, Any]:
    """Only where it may say more than the text."""
    if one.message and (entry.prompt.get("tools") or one.message.content != one.text):
        return {"message": one.message.as_dict()}
    return {}


def _given(holder: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(holder, name, None)) is not None}


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null. A banned token's log-probability is one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(entry: Entry, output: RequestOutput, has_text: bool) -> str:
    asked = ("" if entry.id is None else f"[{entry.id}] ") + _question(entry.prompt)
    if isinstance(output, FailedOutput) and len(asked) > REFUSED_ECHO_CHARACTERS:
        asked = asked[:REFUSED_ECHO_CHARACTERS] + "..."
    answers = [_answer(one.text) if has_text else " ".join(map(str, one.token_ids)) for one in output.outputs]
    if len(answers) > 1:
        answers = [f"[{number}] {answer}" for number, answer in enumerate(answers, 1)]
    return "\n".join([f"> {printable(asked)}", *answers, ""])


def _question(prompt: dict[str, Any]) -> str:
    if "prompt" in prompt or "input_ids" in prompt:
        return str(prompt.get("prompt", prompt.get("input_ids")))
    last = prompt["messages"][-1]
    content = last.get("content", last)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _answer(text: str) -> str:
    """A model can repeat a prompt's escape sequences. A file or a pipe gets its text exactly."""
    return printable(text) if sys.stdout.isatty() else text
