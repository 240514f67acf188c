"""Chat templates, in the sandboxed dialect of Jinja that Hugging Face models are published with."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmctl.recipes.errors import InputError


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InputError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}')
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _compile(template).render({**defaults, **variables, "messages": messages})
    except (jinja2.TemplateError, TypeError) as error:
        raise InputError(f"the model's chat template refuses this conversation: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
