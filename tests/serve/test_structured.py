"""Structured output, tool calls and reasoning, through OpenAI's client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import InputError
from llmctl.serve.protocol.conversation import effort_variables
from tests.guided_cases import save_guided_model
from tests.reply_cases import FAMILIES, WEATHER, tool
from tests.serve.servers import EXACT, running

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


def streamed_and_not(server, **request):
    """The choices, which must be the same when OpenAI's client puts a stream together."""

    def said(choice):
        message = choice.message
        calls = [
            (call.type, call.function.name, call.function.arguments) for call in message.tool_calls or ()
        ]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    request["model"] = server.client.models.list().data[0].id
    whole = server.client.chat.completions.create(**request).choices
    with server.client.chat.completions.stream(**request) as stream:
        assert list(map(said, stream.until_done().current_completion_snapshot.choices)) == list(
            map(said, whole)
        )
    return whole


def test_a_required_call_is_made_and_its_result_goes_back(server):
    tools = [openai.pydantic_function_tool(Pet, name="adopt")]
    choices = streamed_and_not(
        server, messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False, n=2, seed=0
    )
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == (
            "tool_calls",
            None,
            "adopt",
        )
        Pet.model_validate_json(call.function.arguments)
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).choices
    for fields, said in [
        ({"tools": tools}, "no format for tool calls"),
        ({"reasoning_effort": "low"}, "has no"),
    ]:
        with pytest.raises(openai.BadRequestError, match=said):
            server.client.chat.completions.create(model="tiny", messages=HELLO, **fields)


def test_an_effort_sets_the_variable_that_the_template_reads():
    assert effort_variables("high", "{{ reasoning_effort }}") == {"reasoning_effort": "high"}
    assert effort_variables("none", "{{ enable_thinking }}") == {"enable_thinking": False}
    with pytest.raises(InputError, match="turn reasoning off"):
        effort_variables("low", "{{ enable_thinking }}")


KEYS = st.sampled_from(
    ["type", "function", "name", "parameters", "arguments", "text", "id", "json", "properties"]
)
ANYTHING = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 1e308, 10**30, "", "a", "\ud800", "text", "function", "object", "required"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.lists(
    st.dictionaries(KEYS, ANYTHING, max_size=3) | ANYTHING.map(lambda each: tool("a", each)), max_size=2
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"]), "content": st.just("a")},
    optional={"tool_calls": OBJECTS | ANYTHING, "name": ANYTHING, "reasoning_content": ANYTHING},
)


@settings(max_examples=100)
@given(
    st.fixed_dictionaries(
        {"messages": st.lists(MESSAGE, min_size=1, max_size=2), "max_tokens": st.just(1)},
        optional={
            "tools": OBJECTS,
            "tool_choice": st.sampled_from(["required", "none"])
            | st.dictionaries(KEYS, ANYTHING, max_size=2),
            "structured_outputs": st.fixed_dictionaries({"json": ANYTHING}),
            "chat_template_kwargs": st.dictionaries(st.sampled_from(["self", "documents", "a"]), ANYTHING),
            "stream": st.booleans(),
        },
    )
)
def test_no_chat_that_passes_the_schema_is_a_500(server, body):
    """The parts that are free JSON, which a fuzzer of the OpenAPI description hardly reaches."""
    assert server.call("/v1/chat/completions", body)[0] in (200, 400)


@pytest.mark.heavy
def test_reasoning_comes_before_a_named_call(tmp_path):
    original = FAMILIES["qwen"].original
    with running(tmp_path, "--model", save_guided_model(tmp_path / "qwen", original), *EXACT) as server:
        (closer,) = server.call("/tokenize", {"prompt": "</think>"})[1]["tokens"]
        now = tool("now")
        choices = streamed_and_not(
            server,
            **{"messages": HELLO, "tools": [now], "tool_choice": now, "n": 4, "seed": 0, "max_tokens": 300},
            **{"logit_bias": {closer: 4}, "extra_body": {"chat_template_kwargs": {"begun": "<think>"}}},
        )
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"now"}
    assert any(getattr(choice.message, "reasoning_content", None) for choice in choices)


@pytest.mark.heavy
def test_granite_calls_a_tool_and_uses_its_result(tmp_path):
    flags = [
        "--model",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "--max-batch-size=1",
        "--max-seq-len=512",
    ]
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    request = {
        "messages": messages,
        "tools": [tool("get_weather", WEATHER)],
        "temperature": 0,
        "max_tokens": 40,
    }
    with running(tmp_path, *flags, "--backend=torch") as server:
        (choice,) = streamed_and_not(server, **request)
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("get_weather", "Lima")
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        assert (
            "23"
            in server.client.chat.completions.create(model=flags[1], **request).choices[0].message.content
        )
