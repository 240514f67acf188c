"""A file of prompts: checked whole before the model loads, then streamed in flat memory."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.corpus import turns_of
from llmctl.runtime.records import Record, parse_all, read_records

ROLES = {"human": "user", "gpt": "assistant"}
"""ShareGPT's names for the speakers."""


@contextlib.contextmanager
def checked_prompts(path: Path) -> Iterator[tuple[int, Iterator[dict[str, Any]]]]:
    """How many prompts there are, and each as a mapping for `LLM`, with its `where` and any `max_tokens`.

    They pass through a temporary file, since a pipe can be read only once.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        count = 0
        for prompt in parse_all(read_records(path), _prompt):
            spool.write(json.dumps(prompt) + "\n")
            count += 1
        if not count:
            raise InputError(f"{path} holds no prompt; write one a line")
        spool.seek(0)
        yield count, map(json.loads, spool)


def _prompt(record: Record) -> dict[str, Any]:
    if name := record.find("lora", "lora_request"):
        raise InputError(f"{record.where}: LoRA adapters are not supported yet; remove the field {name!r}")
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
