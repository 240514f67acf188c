"""The fields of a chat that go into the chat template."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.conversation import refuse_media
from llmctl.serve.protocol.body import Body, Object, expecting

NOT_VARIABLES = frozenset(
    {"chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer_kwargs", "return_tensors"}
    | {"return_dict", "return_assistant_tokens_mask", "padding", "truncation", "max_length"}
)
"""Arguments of `apply_chat_template` that `chat_template_kwargs` must not reach."""


class Message(Body):
    """Other keys, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[Object], Field(fail_fast=True)] | None, expecting("a string or a list of parts")
    ] = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a message of the role {self.role} needs content")
        for part in self.content if isinstance(self.content, list) else ():
            refuse_media(part)
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError('a part of the content must be {"type": "text", "text": "..."}')
        return self

    def for_template(self) -> Object:
        """`developer` is OpenAI's newer name for `system`, which is the one that templates know."""
        role = "system" if self.role == "developer" else self.role
        return {**(self.model_extra or {}), "role": role, "content": self.content}


class Conversation(Body):
    messages: Annotated[list[Message], Field(fail_fast=True)] = Field(min_length=1)
    tools: Annotated[list[Object], Field(fail_fast=True)] | None = None
    documents: Annotated[list[Object], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Object = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, given: Object) -> Object:
        if refused := given.keys() & NOT_VARIABLES:
            raise ValueError(f"a request can set the template's variables, and {min(refused)} is not one")
        return given

    @property
    def chat(self) -> Object:
        """As `PromptEncoder` takes it."""
        options = {name: getattr(self, name) for name in Conversation.model_fields}
        messages = [message.for_template() for message in self.messages]
        return {**options, "messages": messages, "tools": self.tools or None}


def effort_variables(effort: str, template: str) -> Object:
    """OpenAI's `reasoning_effort`, as variables that the template reads."""
    has_switch = "enable_thinking" in template
    if effort == "none" and has_switch:
        return {"enable_thinking": False}
    if effort != "none" and "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    remedy = 'leave it out, or turn reasoning off with "none"' if has_switch else "leave it out"
    raise InputError(f"this model's chat template has no reasoning_effort of {effort!r}; {remedy}")
