"""A file of prompts: checked whole before the model loads, then streamed in flat memory."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.api.prompt_encoder import CHAT_OPTIONS, TOOL_OPTIONS, chat_options
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.peft_config import PeftConfig
from llmctl.runtime.data.layouts import CHAT_FIELDS, INSTRUCTION_INPUT, instruction_of, messages_of
from llmctl.runtime.data.record import Record, located, parse_all
from llmctl.runtime.data.records import read_records
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.text import conversation
from llmctl.runtime.text.replies.tools import ToolUse

logger = logging.getLogger(__name__)

ID_FIELDS = ("input_ids", "prompt_token_ids", "logits")
LENGTH_FIELDS = ("max_tokens", "output_tokens", "max_completion_tokens", "max_new_tokens")
ADAPTER_FIELDS = ("lora", "lora_request", "lora_path")
SAMPLING_FIELDS = frozenset(each.name for each in dataclasses.fields(SamplingParams)) - {"max_tokens"}
MAX_NAMES_IN_A_WARNING = 20


@dataclass
class Entry:
    """One prompt of a run."""

    where: str
    prompt: dict[str, Any]
    """A mapping for `LLM`."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Its own fields of `SamplingParams`."""
    lora: str | None = None
    id: Any = None


class Entries(NamedTuple):
    total: int
    has_adapters: bool
    entries: Iterator[Entry]


def given_prompts(texts: Sequence[str], *, chat: bool) -> Entries:
    prompts = ({"prompt": text} | ({"messages": [_user(text)]} if chat else {}) for text in texts)
    return Entries(len(texts), False, (Entry(f"prompt {n}", prompt) for n, prompt in enumerate(prompts, 1)))


@contextlib.contextmanager
def checked_prompts(
    path: Path, *, chat: bool = False, flags: Mapping[str, Any] | None = None, unused: Collection[str] = ()
) -> Iterator[Entries]:
    """The file's prompts. They pass through a temporary file, since a pipe can be read only once.

    `flags` are the sampling fields that replace a record's. `unused` are those that would have no effect.
    """
    reader = _Reader(path, chat, flags or {}, SAMPLING_FIELDS.difference(unused))
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        total = 0
        for entry in parse_all(read_records(path), reader.entry):
            print(json.dumps(vars(entry), default=str), file=spool)  # A Parquet file's id may be a date.
            total += 1
        if not total:
            raise InputError(f"{path} holds no prompt; write one a line")
        if reader.passed_over:
            logger.warning("%s: these fields have no effect: %s", path, ", ".join(reader.passed_over))
        spool.seek(0)
        yield Entries(total, reader.has_adapters, (Entry(**json.loads(line)) for line in spool))


class _Reader:
    def __init__(self, file: Path, chat: bool, flags: Mapping[str, Any], sampling: frozenset[str]) -> None:
        self.has_adapters = False
        self.passed_over: dict[str, None] = {}
        self._file, self._chat, self._flags, self._sampling_fields = file, chat, flags, sampling
        self._check_adapter = functools.cache(PeftConfig.read)

    def entry(self, record: Record) -> Entry:
        with located(record.where):
            conversation.refuse_media({key: value for key, value in record.fields.items() if key != "type"})
            for name in CHAT_FIELDS:
                conversation.refuse_too_many(record.fields.get(name))
        prompt, used = self._prompt(record)
        entry = Entry(
            record.where, prompt, self._sampling(record), self._adapter(record), record.fields.get("id")
        )
        used += ["id", record.find(*LENGTH_FIELDS), record.find(*ADAPTER_FIELDS), *entry.sampling]
        for name in record.fields:
            if name not in used and len(self.passed_over) < MAX_NAMES_IN_A_WARNING:
                self.passed_over[f"{name!r:.40}"] = None
        return entry

    def _prompt(self, record: Record) -> tuple[dict[str, Any], list[str | None]]:
        """The mapping for `LLM`, and the fields that went into it."""
        prompt: dict[str, Any] = {}
        used = [record.find("prompt", "text")]
        if used[0]:
            prompt["prompt"] = record.text("prompt", "text")
        elif not record.find(*CHAT_FIELDS) and (example := instruction_of(record)):
            prompt["prompt"], used = example[0], ["instruction", record.find(*INSTRUCTION_INPUT)]
        if len(prompt.get("prompt", "")) > conversation.MAX_CHARACTERS:
            raise InputError(f"{record.where}: {conversation.too_long()}")
        if name := record.find(*ID_FIELDS):
            return {**prompt, "input_ids": record.token_ids(name)}, [*used, name]

        if messages := messages_of(record):
            used.append(record.find(*CHAT_FIELDS))
        elif not prompt:
            record.require("prompt", "input_ids", "messages", *filter(record.find, CHAT_FIELDS))
            raise InputError(f"{record.where}: the conversation is empty")
        elif self._chat:
            messages = [_user(prompt["prompt"])]
        else:
            return prompt, used
        if record.find("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": record.text("system")})
            used.append("system")
        options = {
            name: _option(record, name)
            for name in (*CHAT_OPTIONS, *TOOL_OPTIONS, "chat_template_kwargs")
            if record.find(name)
        }
        with located(record.where):
            tools = conversation.checked_options(chat_options(options))["tools"]
            ToolUse.of(tools or (), *map(options.get, TOOL_OPTIONS))
            prompt |= {"messages": conversation.checked_messages(messages), **options}
        return prompt, [*used, *options]

    def _sampling(self, record: Record) -> dict[str, Any]:
        own = {name: _setting(record, name) for name in record.fields if name in self._sampling_fields}
        stop = record.blank.get("stop")
        if isinstance(stop, str) and stop and ("\n" in stop or not record.is_row):
            own["stop"] = stop  # A newline is the commonest stop string.
        if record.find(*LENGTH_FIELDS):
            own["max_tokens"] = record.count(*LENGTH_FIELDS)
        if own:
            with located(record.where):
                SamplingParams(**{**own, **self._flags})
        return own

    def _adapter(self, record: Record) -> str | None:
        """A path, or trtllm-bench's object with one: relative to the file, else to the working folder."""
        name = record.find(*ADAPTER_FIELDS)
        if name is None:
            return None
        value = record.fields[name]
        value = value.get("lora_path") if isinstance(value, dict) else value
        if not isinstance(value, str):
            raise InputError(
                f"{record.where}: {name} must be an adapter's folder, or an object with a lora_path"
            )
        folder = Path(os.path.expanduser(value))
        folder = self._file.parent / folder if os.path.exists(self._file.parent / folder) else folder
        if not os.path.exists(folder):
            raise InputError(f"{record.where}: {value!r:.200} is not an adapter: there is no such folder")
        with located(record.where):
            self._check_adapter(folder)
        self.has_adapters = True
        return str(folder)


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _option(record: Record, name: str) -> Any:
    if name in ("tools", "documents", "chat_template_kwargs"):
        return record.structure(name)
    if name == "tool_choice":
        return record.structure(name) if str(record.fields[name]).lstrip()[:1] == "{" else record.fields[name]
    return record.text(name) if name == "chat_template" else _setting(record, name)


def _setting(record: Record, name: str) -> Any:
    """A field's value as JSON would hold it. In a table everything is text, and integers may end in `.0`."""
    value = record.fields[name]
    if name == "guided_decoding":
        return record.structure(name)
    if record.is_row and name in ("stop", "bad_words"):
        return record.structure(name) if re.fullmatch(r'\s*\[\s*(".*"\s*)?\]\s*', value, re.DOTALL) else value
    if record.is_row and name in ("stop_token_ids", "bad_token_ids") and value.count("[") < 2:
        return record.token_ids(name) if value.strip("[ ]") else []
    if isinstance(value, str) and name not in ("stop", "bad_words"):
        with contextlib.suppress(ValueError, RecursionError):  # SamplingParams says what the field takes.
            value = json.loads(re.sub(r"^\s*(\d+),(\d\d?)\s*$|^\s*0,(\d+)\s*$", _with_point, value.lower()))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_point(number: re.Match[str]) -> str:
    """A decimal comma, where it can't be a separator of thousands."""
    return number[0].replace(",", ".")
