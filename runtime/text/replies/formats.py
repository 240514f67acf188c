"""How each family writes its reasoning and its tool calls. A model's chat template says which it uses."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from llmctl.runtime.text.replies import history
from llmctl.runtime.text.replies.gemma_calls import GemmaFields
from llmctl.runtime.text.replies.harmony import Harmony
from llmctl.runtime.text.replies.json_calls import JsonObjects, NameThenJson
from llmctl.runtime.text.replies.notation import Notation
from llmctl.runtime.text.replies.xml_calls import XmlParameters


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    gap: str = ""
    """What stands between the closer and the answer."""
    answer_end: str = ""
    label: str = ""
    """What may follow the opener, and is no part of the reasoning."""
    sign: str = ""
    """What the template holds, if the closer says too little."""


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]
    """The template holds all of these."""
    openers: tuple[str, ...]
    notation: Notation
    closer: str = ""
    padding: str = ""
    """Inside the opener and the closer."""
    between: str | None = None
    """Between calls, if each has its own opener and there may be several."""
    bare: str = ""
    """The first character of calls that begin a reply with no opener."""
    stop: str = ""
    """A token that ends a turn of calls, which the model's config may not list."""
    answer_start: str = ""
    """What an answer that is no call starts with."""
    fit: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Changes a message of the conversation so that the template takes it."""


THINKING = {
    "gpt-oss": Thinking(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", sign="<|channel|>"
    ),
    "gemma-4": Thinking("<|channel>", "<channel|>", label="thought\n"),
    "granite": Thinking("<think>", "</think>", "<response>", "</response>", sign="<response></response>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "qwen": Thinking("<think>", "</think>", "\n\n"),
}
CALLS = {
    "gpt-oss": CallFormat(
        ("<|channel|>", "<|message|>"),
        ("<|channel|>commentary to=functions.",),
        Harmony(),
        stop="<|call|>",
        answer_start="<|channel|>final<|message|>",
        fit=history.with_one_text,
    ),
    "gemma-4": CallFormat(
        ("<|tool_call>",),
        ("<|tool_call>",),
        GemmaFields(),
        "<tool_call|>",
        between="",
        stop="<|tool_response>",
    ),
    "granite-3": CallFormat(
        ("<|tool_call|>", "<|start_of_role|>"), ("<|tool_call|>", "<tool_call>"), JsonObjects(True), bare="["
    ),
    "qwen-3.5": CallFormat(
        ("<tool_call>", "<function="), ("<tool_call>",), XmlParameters(), "</tool_call>", "\n", "\n"
    ),
    "qwen": CallFormat(("<tool_call>",), ("<tool_call>",), JsonObjects(), "</tool_call>", "\n", "\n"),
    "mistral": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"), ("[TOOL_CALLS]",), NameThenJson(), between="", fit=history.with_short_ids
    ),
    "mistral-nemo": CallFormat(
        ("[TOOL_CALLS]",), ("[TOOL_CALLS]",), JsonObjects(True), fit=history.with_short_ids
    ),
    "llama-3": CallFormat(
        ("<|start_header_id|>", '"parameters"'),
        ("<|python_tag|>",),
        JsonObjects(key="parameters"),
        bare="{",
        stop="<|eom_id|>",
    ),
}
"""The first that fits is taken, in both tables."""

PLAIN_CALLS = CallFormat((), (), JsonObjects(True), bare="[")
"""For a call that is required of a model with no format of its own."""


def call_format(template: str) -> CallFormat | None:
    return next((each for each in CALLS.values() if all(sign in template for sign in each.signs)), None)


def thinking_format(template: str, control_tokens: Container[str]) -> Thinking | None:
    """Some templates leave reasoning to the system prompt. Then only the tokens show it."""
    for each in THINKING.values():
        sign = each.sign or each.closer
        if sign in template or (
            not each.sign and each.opener in control_tokens and each.closer in control_tokens
        ):
            return each
    return None


def fit_messages(template: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A conversation with earlier calls in OpenAI's form, as this template needs it."""
    drops_calls = "content" in template and "tool_calls" not in template
    if not (calls := call_format(template) or (PLAIN_CALLS if drops_calls else None)):
        return messages
    messages = [calls.fit(history.with_parsed_arguments(message)) for message in messages]
    if not (drops_calls and calls.notation == JsonObjects(listed=True)):
        return messages
    return [history.with_calls_as_content(message, "".join(calls.openers[:1])) for message in messages]
