"""An assistant's reply in the shape of OpenAI's API, whole or as deltas."""

import secrets
import string
from dataclasses import asdict, dataclass, field
from typing import Any

ID_LENGTH = 9
"""Mistral's templates take no other."""


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


@dataclass(slots=True)
class Function:
    name: str
    arguments: str = ""
    """JSON text. It is unfinished if the output was cut off."""


@dataclass(slots=True)
class ToolCall:
    function: Function
    id: str = field(default_factory=_new_id, compare=False)
    type: str = "function"


@dataclass(slots=True)
class AssistantMessage:
    """Its fields only grow. It can be appended to a conversation as it is."""

    content: str = ""
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    role: str = "assistant"

    def as_dict(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": list(map(asdict, self.tool_calls))}
        return message


class MessageCursor:
    """How much of one message a reader has seen. Another thread may be adding to the message."""

    def __init__(self) -> None:
        self._seen = {"reasoning_content": 0, "content": 0}
        self._seen_of_calls: list[int] = []

    def news(self, message: AssistantMessage) -> dict[str, Any]:
        """OpenAI's `delta`, which is empty if nothing is new."""
        delta: dict[str, Any] = {}
        for key, seen in self._seen.items():
            if new := (getattr(message, key) or "")[seen:]:
                delta[key], self._seen[key] = new, seen + len(new)
        for index, call in enumerate(message.tool_calls):
            if index == len(self._seen_of_calls):
                self._seen_of_calls.append(0)
                entry = asdict(call)
            elif new := call.function.arguments[self._seen_of_calls[index] :]:
                entry = {"function": {"arguments": new}}
            else:
                continue
            self._seen_of_calls[index] += len(entry["function"]["arguments"])
            delta.setdefault("tool_calls", []).append({"index": index, **entry})
        return delta
