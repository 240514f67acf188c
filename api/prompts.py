"""A file of prompts: checked whole before the model loads, then streamed in flat memory."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.peft_config import PeftConfig
from llmctl.runtime.data.corpus import turns_of
from llmctl.runtime.data.records import Record, parse_all, read_records

ROLES = {"human": "user", "gpt": "assistant"}
"""ShareGPT's names for the speakers."""


@contextlib.contextmanager
def checked_prompts(path: Path) -> Iterator[tuple[int, bool, Iterator[dict[str, Any]]]]:
    """How many prompts there are, whether any has an adapter, and each as a mapping for `LLM`.

    Each also has its `where`, and any `max_tokens` and `lora`. They pass through a temporary file, since a
    pipe can be read only once.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        count, check = 0, functools.lru_cache(PeftConfig.read)
        for prompt in parse_all(
            read_records(path), lambda record: _prompt(record) | _adapter(record, path, check)
        ):
            spool.write(json.dumps(prompt) + "\n")
            count += 1
        if not count:
            raise InputError(f"{path} holds no prompt; write one a line")
        spool.seek(0)
        yield count, bool(check.cache_info().currsize), map(json.loads, spool)


def _adapter(record: Record, file: Path, check: Callable[[Path], object]) -> dict[str, str]:
    """A path, or trtllm-bench's object that holds one: relative to the file, else to the working folder."""
    name = record.find("lora", "lora_request", "lora_path")
    if name is None:
        return {}
    value = record.fields[name]
    value = value.get("lora_path") if isinstance(value, dict) else value
    if not isinstance(value, str):
        raise InputError(f"{record.where}: {name} must be an adapter's folder, or an object with a lora_path")
    folder = Path(value).expanduser()
    folder = file.parent / folder if (file.parent / folder).exists() else folder
    try:
        check(folder)
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None
    return {"lora": str(folder)}


def _prompt(record: Record) -> dict[str, Any]:
    prompt: dict[str, Any] = {"where": record.where}
    if record.find("prompt", "text"):
        prompt["prompt"] = record.text("prompt", "text")
    if record.find("input_ids", "prompt_token_ids", "logits"):
        prompt["input_ids"] = record.token_ids("input_ids", "prompt_token_ids", "logits")
    elif turns := turns_of(record):
        prompt["messages"] = [{"role": ROLES.get(role, role), "content": text} for role, text in turns]
    elif "prompt" not in prompt:
        record.require("prompt", "input_ids", "messages")
        raise InputError(f"{record.where}: the conversation is empty")
    if record.find("max_tokens", "output_tokens"):
        prompt["max_tokens"] = record.count("max_tokens", "output_tokens")
    return prompt
