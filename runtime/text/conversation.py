"""What callers pass as a conversation, checked and copied into the plain data that a template may see."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from llmctl.recipes.errors import InputError

MAX_CHARACTERS = 2**24
"""The longest prompt: about four times the text of a million tokens."""
MAX_MESSAGES = 2**16

MEDIA = frozenset(
    {"image", "images", "image_url", "input_image", "image_embeds", "image_pil", "multi_modal_data"}
    | {"audio", "audios", "audio_url", "input_audio", "video", "videos", "video_url"}
)
"""The keys and content types under which images, sound and video come."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SHAPE = 'a conversation is a list of messages such as {"role": "user", "content": "Hello"}'


def too_long() -> InputError:
    return InputError(f"the prompt has more than {MAX_CHARACTERS:,} characters, the limit; shorten it")


def refuse_too_many(messages: Any) -> None:
    if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
        raise InputError(f"the conversation has more than {MAX_MESSAGES:,} messages, the limit; shorten it")


def refuse_media(holder: Mapping[Any, Any]) -> None:
    """Raise if a prompt, a message or a part of its content is anything but text."""
    kind = holder.get("type")
    found = [key for key in MEDIA if not _is_empty(holder.get(key))]
    if isinstance(kind, str) and (kind in MEDIA or kind in ("file", "input_file")):
        found = [kind]
    if found:
        raise InputError(f"{min(found)}: llmctl runs text only, with no images, sound or files; remove it")


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """A copy of the messages, less their keys that are None, which OpenAI's clients write for `not given`."""
    refuse_too_many(messages)
    messages = plain(messages)
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(_SHAPE)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} has no role; {_SHAPE}")
        _refuse_media_within(message)
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the arguments of `apply_chat_template`, with this project's default for how a chat ends."""
    options = dict(options)
    if isinstance(tools := options.get("tools"), list | tuple):
        options["tools"] = [_schema(tool) if inspect.isroutine(tool) else tool for tool in tools]
    options = plain(options)
    for name in ("tools", "documents"):
        items = options.setdefault(name, None)
        if items is not None and not (
            isinstance(items, list | tuple) and all(isinstance(item, dict) for item in items)
        ):
            raise InputError(f"{name} must be a list of JSON objects, not {items!r:.60}")
    kinds: dict[str, tuple[Any, str]] = {
        "chat_template": (str, "a template or the name of one"),
        "add_generation_prompt": (int, "true or false"),
        "continue_final_message": (int | str, "true, false or a message's key"),
    }
    for name, (kind, expected) in kinds.items():
        if not isinstance(options.setdefault(name, None), kind | None):
            raise InputError(f"{name} must be {expected}, not {options[name]!r:.60}")
    continues = options["continue_final_message"] = options["continue_final_message"] or False
    if options["add_generation_prompt"] is None:
        options["add_generation_prompt"] = not continues
    if continues and options["add_generation_prompt"]:
        raise InputError(
            "continue_final_message goes on with the last message, and add_generation_prompt starts a new "
            "one; set only one of them"
        )
    return options


def plain(value: Any) -> Any:
    """A copy made of JSON's types, since a template could call the methods of anything else."""
    room = MAX_CHARACTERS

    def copy(item: Any) -> Any:
        nonlocal room
        room -= len(item) + 8 if isinstance(item, str) else 8  # Any value takes some room in the prompt.
        if room < 0:
            raise too_long()
        if isinstance(item, int) and item.bit_length() > 4096:  # Python would refuse to print it.
            raise InputError("a number in the conversation has too many digits")
        if item is None or type(item) in (str, int, float, bool):
            return item
        if isinstance(item, str):
            return "".join(item)  # An enum's str() is its name.
        if isinstance(item, Mapping):
            return {copy(key): copy(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return (tuple if isinstance(item, tuple) else list)(map(copy, item))
        if isinstance(item, int | float):
            return float(item) if isinstance(item, float) else int(item)
        return copy(_unwrapped(item))

    try:
        return copy(value)
    except (RecursionError, TypeError) as error:
        raise InputError(f"the conversation can't be read as JSON data: {error}") from None


def _unwrapped(item: Any) -> Any:
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if hasattr(item, "model_dump"):  # Pydantic's, such as a reply from OpenAI's client.
        return item.model_dump()
    if getattr(item, "ndim", None) == 0:  # NumPy's scalars.
        return item.item()
    raise InputError(
        f"a conversation holds only text and JSON data, and no images; remove the {type(item).__name__}"
    )


def _refuse_media_within(holder: dict[str, Any]) -> None:
    refuse_media(holder)
    content = holder.get("content")
    for part in content if isinstance(content, list | tuple) else ():
        # A tool's result may be a list of any objects. A part has a type, or else only its one key.
        if isinstance(part, dict) and ("type" in part or len(part) == 1):
            _refuse_media_within(part)
    if isinstance(content, dict) and "type" in content:
        refuse_media(content)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _schema(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its errors share no base.
        raise InputError(f"the tool {function.__name__} can't be described to the model: {error}") from error
