"""Earlier calls, as OpenAI's clients send them, in the shape that a model's template takes."""

import hashlib
from typing import Any

from llmctl.runtime.text.conversation import REASONING_KEYS
from llmctl.runtime.text.message import ID_LENGTH
from llmctl.runtime.text.replies.notation import from_text, to_json

Message = dict[str, Any]


def with_parsed_arguments(message: Message) -> Message:
    """Templates want arguments as an object and some content, and take even an empty list for a call."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return message
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    return {"content": "", **message, "tool_calls": list(map(_parsed, calls))} if calls else message


def with_calls_as_content(message: Message, opener: str) -> Message:
    """For a template that would leave them out."""
    calls, content = message.get("tool_calls"), message.get("content")
    if not (isinstance(calls, list) and isinstance(content, str) and all(map(_function, calls))):
        return message
    listed = [{key: _function(call).get(key) for key in ("name", "arguments")} for call in calls]
    return {**message, "content": f"{content}{opener}{to_json(listed)}"}


def with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse the ids that other servers make."""
    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = _short(message["tool_call_id"])
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = [
            {**call, "id": _short(call["id"])} if isinstance(call, dict) and "id" in call else call
            for call in calls
        ]
    return message


def with_one_text(message: Message) -> Message:
    """gpt-oss's template refuses a call that has both reasoning and content. The model needs the former."""
    reasons = any(message.get(key) for key in REASONING_KEYS)
    return {**message, "content": ""} if reasons and message.get("tool_calls") else message


def _function(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _parsed(call: Any) -> Any:
    function = _function(call)
    if isinstance(text := function.get("arguments"), str) and isinstance(
        value := from_text(text or "{}"), dict
    ):
        parsed = {**function, "arguments": value}
        return {**call, "function": parsed} if "function" in call else parsed
    return call


def _short(given: Any) -> str:
    if isinstance(given, str) and len(given) == ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]
