"""Where the common layouts of data sets keep their text: plain fields, Alpaca's, and conversations."""

import re
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.data.record import Record

TEXT_FIELDS = ("text", "article", "prompt", "content", "document", "sentence", "input", "question")
CHAT_FIELDS = ("conversations", "messages")
INSTRUCTION_INPUT = ("input", "context")
INSTRUCTION_OUTPUT = ("output", "response")
"""Alpaca's names, then Dolly's."""
RECORD_FIELDS = frozenset({*TEXT_FIELDS, *CHAT_FIELDS, "instruction", "input_ids", "prompt_token_ids"})
"""An object with one of these is a record, and no wrapper around records."""

_ROLES = {"human": "user", "gpt": "assistant"} | {
    name: name for name in ("system", "user", "assistant", "tool")
}
_TURN_KEYS = {"from": "role", "role": "role", "value": "content", "content": "content"}


def text_of(record: Record) -> str:
    """A record's main text: a field with a usual name, an instruction, a conversation, or its only string."""
    # Some Alpaca sets also have the whole example in `text`.
    if not record.find("text") and (example := instruction_of(record)):
        return "\n\n".join(filter(None, example))
    if record.find(*TEXT_FIELDS):
        return record.text(*TEXT_FIELDS)
    if turns := turns_of(record):
        return "\n\n".join(text for _, text in turns)
    strings = [name for name, value in record.fields.items() if isinstance(value, str)]
    names = [name for name in (*strings, *record.blank) if name.rpartition("_")[2] != "id"]
    # A longer name is probably the first text of a table that has no header.
    only = len(names) == 1 and re.fullmatch("[a-z]+(_[a-z]+)?", names[0])
    return record.text(*(names if only else TEXT_FIELDS))


def has_empty_text(record: Record) -> bool:
    """Whether the record has a place for its text, and nothing in it."""
    if record.find(*TEXT_FIELDS, *CHAT_FIELDS, "instruction"):
        return False
    return not record.fields or not record.blank.keys().isdisjoint(TEXT_FIELDS)


def instruction_of(record: Record) -> tuple[str, str | None] | None:
    """An Alpaca record's request, which is its instruction and then its input, and its answer."""
    is_filled = record.find("instruction") or ("instruction" in record.blank and record.find("input"))
    if not is_filled or record.find(*set(TEXT_FIELDS) - {"text", "input"}):
        return None

    def text(*names: str) -> str | None:
        name = record.find(*names)
        if name and type(record.fields[name]) in (int, float):  # The answer to a sum.
            return str(record.fields[name])
        return record.text(name) if name else None

    request = "\n\n".join(filter(None, [text("instruction"), text(*INSTRUCTION_INPUT)]))
    return request, text(*INSTRUCTION_OUTPUT)


def messages_of(record: Record) -> list[dict[str, Any]] | None:
    """The record's conversation, if any: all that its turns hold, with OpenAI's names for ShareGPT's."""
    name = record.find(*CHAT_FIELDS)
    if name is None:
        return None
    turns = record.structure(name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(
            f'{record.where}: {name} must be a list of turns such as {{"role": ..., "content": ...}}'
        )
    messages = []
    for number, turn in enumerate(turns, 1):
        given = {key: value for key, value in turn.items() if value is not None}
        message = {_TURN_KEYS.get(key.strip().lower(), key): value for key, value in given.items()}
        if len(message) < len(given):
            raise InputError(f"{record.where}: turn {number} gives its role or its content twice; keep one")
        if not isinstance(role := message.get("role"), str) or not role.strip():
            raise InputError(f"{record.where}: turn {number} needs a `role` or a `from` that is text")
        messages.append({**message, "role": _ROLES.get(role.strip().lower(), role)})
    return messages


def turns_of(record: Record) -> list[tuple[str, str]] | None:
    """The role and text of each turn that has any text. None if the record is no conversation."""
    messages = messages_of(record)
    if messages is None:
        return None
    turns = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            if other := next((part for part in content if not isinstance(part.get("text"), str)), None):
                raise InputError(
                    f"{record.where}: a turn holds {other.get('type', other)!r:.40}, "
                    "but llmctl takes only text; remove it"
                )
            content = "\n".join(part["text"] for part in content)
        turn = Record.of(record.where, [("content", content)])
        if turn.fields:
            turns.append((message["role"], turn.text("content")))
    return turns
