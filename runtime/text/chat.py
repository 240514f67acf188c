"""Chat templates, in the sandboxed dialect of Jinja that Hugging Face models are published with.

The text is that of `transformers`' `apply_chat_template`, which takes seconds to import.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.conversation import REASONING_KEYS

Messages = list[dict[str, Any]]
Templates = str | Mapping[str, str] | None
"""A model's chat template, or its several by name."""

_END_MARK = "LLMCTL_MESSAGE_GOES_ON"
_PART_MARK = "LLMCTL_PART_"


def choose_template(templates: Templates, asked: str | None, *, has_tools: bool) -> str:
    """`asked` is a template's name or its text."""
    named = templates if isinstance(templates, Mapping) else {"default": templates} if templates else {}
    if asked is not None:
        if asked not in named and "{" not in asked:
            raise InputError(
                f"chat_template {asked!r:.60} is neither the text of a Jinja template nor the name of one of "
                f"this model's ({', '.join(named) or 'it has none'})"
            )
        return named.get(asked, asked)
    if not named:
        raise InputError(
            "this model has no chat template; give it plain prompts or a chat_template, or use a chat model"
        )
    name = "tool_use" if has_tools and "tool_use" in named else "default"
    if name not in named:
        raise InputError(
            f"this model has no default chat template; set chat_template to {' or '.join(named)}"
        )
    return named[name]


def render_chat(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    variables = dict(variables)
    continued = variables.pop("continue_final_message", False)
    messages = [_with_reasoning_under_each_key(message) for message in messages]
    if not continued:
        return _render(template, messages, variables)

    # The template closes the last message like any other, so its end is marked, and the text is cut there.
    key = continued if isinstance(continued, str) else "content"
    last, said = _marked(messages[-1], key)
    text = _render(template, [*messages[:-1], last], variables)
    before, mark, after = text.rpartition(_END_MARK)
    if not mark or said.strip() not in text:
        raise InputError(
            f"continue_final_message: the chat template drops or changes the last message's {key}"
        )
    return before if after.startswith(" ") else before.rstrip()  # Trimmed, if the template trims.


def fit_content_parts(template: str, messages: Messages, variables: Mapping[str, Any]) -> Messages:
    """The messages, with lists of text parts joined by newlines if the template takes only strings.

    Such a template would fail on a list, leave it out, or print it as Python does.
    """
    if not any(map(_has_text_parts, messages)):
        return messages
    probe = [
        {**message, "content": [{"type": "text", "text": f"{_PART_MARK}{index}_"}]}
        if _has_text_parts(message)
        else message
        for index, message in enumerate(messages)
    ]

    def shown(probe: Messages) -> set[str]:
        try:
            text = _render(template, probe, variables)
        except InputError:
            return set()
        return set() if f"'text': '{_PART_MARK}" in text else set(re.findall(rf"{_PART_MARK}\d+", text))

    return messages if shown(probe) >= shown(_joined(probe)) else _joined(messages)


def _has_text_parts(message: dict[str, Any]) -> bool:
    parts = message.get("content")
    return isinstance(parts, list | tuple) and all(
        isinstance(part, dict)
        and part.get("type") in ("text", "input_text", "output_text")
        and isinstance(part.get("text"), str)
        for part in parts
    )


def _joined(messages: Messages) -> Messages:
    return [
        {**message, "content": "\n".join(part["text"] for part in message["content"])}
        if _has_text_parts(message)
        else message
        for message in messages
    ]


def _with_reasoning_under_each_key(message: dict[str, Any]) -> dict[str, Any]:
    """Templates disagree on where an assistant's reasoning is."""
    key = next((key for key in REASONING_KEYS if key in message), None)
    return {"thinking": message[key], **message, "reasoning_content": message[key]} if key else message


def _marked(message: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The message with a mark after the text under `key`, and that text."""
    value, mark = message.get(key), _END_MARK + " "
    if isinstance(value, str):
        copies = [name for name in REASONING_KEYS if key in REASONING_KEYS and message.get(name) == value]
        return {**message, **dict.fromkeys([key, *copies], value + mark)}, value
    parts = list(value) if isinstance(value, list | tuple) else []
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            parts[index] = {**part, "text": part["text"] + mark}
            return {**message, key: parts}, part["text"]
    raise InputError(f"continue_final_message: the last message has no text in {key!r:.60} to go on with")


def _render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render({**variables, "messages": messages})
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from error
    except Exception as error:  # A template is a program, and fails in all the ways that Python does.
        raise InputError(f"the model's chat template refuses this conversation: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """Takes no name with a leading underscore, since Python itself looks some of those up and calls them."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name!r}")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    functions: dict[str, Callable[..., Any]] = {
        "namespace": _PublicNamespace,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return environment.from_string(template, globals=functions)
