"""Structured output, tool calls and reasoning, through OpenAI's client."""

import json
import re
from typing import Literal

import pydantic
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


def test_the_client_parses_its_own_response_format(server):
    answer = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Pet, n=4, seed=0
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Pet] * 4


@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"guided_regex": "[0-9]{3}-[ab]"}, "[0-9]{3}-[ab]"),
        ({"guided_choice": ["oui", "né"]}, "oui|né"),
        ({"guided_grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        (
            {"guided_json": json.dumps(SCHEMA), "guided_whitespace_pattern": ""},
            r"\[(true|false),(true|false)]",
        ),
        ({"structured_outputs": {"choice": ["a", "b"], "json": None}}, "a|b"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
    ],
)
def test_each_spelling_of_a_form_is_enforced(server, fields, form):
    answer = server.call("/v1/completions", {"prompt": "Hello", "n": 3, "seed": 0, **fields})[1]
    assert all(re.fullmatch(form, choice["text"]) for choice in answer["choices"]), answer
