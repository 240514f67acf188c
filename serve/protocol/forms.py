"""The fields that give an output its form: OpenAI's `response_format`, and vLLM's two spellings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.guided import GuidedDecodingParams
from llmctl.serve.protocol.body import Body, Object, expecting


class JsonSchema(Body):
    content: Object = Field(default={}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with that")
        return self

    @property
    def fields(self) -> Object:
        if self.json_schema:
            return {"json": self.json_schema.content}
        return {"json_object": True} if self.type == "json_object" else {}


class Form(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: Object = {}
    """The fields of `GuidedDecodingParams`, which the next five also set."""
    guided_json: Annotated[Object | str | None, expecting("a JSON schema")] = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def guided_decoding(self) -> GuidedDecodingParams | None:
        own = [name for name in self.model_fields_set if name.startswith("guided_")]
        spellings = (
            self.response_format.fields if self.response_format else {},
            {name: value for name, value in self.structured_outputs.items() if value is not None},
            {name.removeprefix("guided_"): getattr(self, name) for name in own},
        )
        fields = {name: value for spelling in spellings for name, value in spelling.items()}
        if len(fields) < sum(map(len, spellings)):
            raise InputError("give only one of response_format, structured_outputs and the guided_ fields")
        return GuidedDecodingParams.of(fields) if fields else None
