"""Whatever a reply's grammar allows must parse to what was asked for. Random walks stand in for a model."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from llmctl import GuidedDecodingParams, InputError
from llmctl.runtime.text.grammar_trial import Vocabulary, start_matcher
from tests.guided_cases import PERSON, SHORT, closed
from tests.reply_cases import FAMILIES, TOOLS, WEATHER, Family, tool

ALL = FAMILIES | {"unknown": Family('[{"name": "weather", "arguments": {"city": "Lima"}}]')}
NESTED = {
    "type": "object",
    "$defs": {"person": PERSON, "list": {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 1}},
    "properties": {
        "who": {"$ref": "#/$defs/person"},
        "all": {"type": "array", "items": {"$ref": "#/$defs/person"}, "minItems": 1, "maxItems": 2},
        "deep": {"$ref": "#/$defs/list"},
        "unit": {"enum": ["c", "cm", 3, None, {"a:": [True]}]},
        "code": {"type": "string", "pattern": "^[a-c]+7", "minLength": 3, "maxLength": 5},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "x": {"type": "number", "minimum": 1, "maximum": 2},
        "flags": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["unit", "x"],
}
SCHEMAS = {
    "weather": WEATHER,
    "weather_2": WEATHER,
    "plan": NESTED,
    "now": closed(),
    "free": {"type": "object"},
}
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


@functools.cache
def vocabulary(family):
    end = family.tokenizer.control_tokens.get("<|return|>", 0)
    return Vocabulary(family.tokenizer.to_json(), family.tokenizer.size, [end]).load()


def matcher_of(family, reply, guided=None):
    matcher = start_matcher(vocabulary(family), reply.grammar(guided))
    assert not matcher.get_error()
    return matcher


def accepts(family, matcher, text):
    ids = [*family.tokenizer.encode(text), vocabulary(family).eos_token]
    return matcher.deep_copy().validate_tokens(ids) == len(ids)


def walks(family, start, count):
    """Complete outputs. Markers and closing characters are favoured, so that they end."""
    tokens, rng = vocabulary(family), random.Random(0)
    texts = [tokens.decode_bytes([token]) for token in range(tokens.vocab_size)]
    weights = np.array(
        [30 if tokens.is_special_token(n) or text in b'"}]' else 1 for n, text in enumerate(texts)]
    )
    endings = [family.tokenizer.encode(text) for text in ("\n</parameter>", "</think>", "<tool_call>")]
    for _ in range(count):
        matcher, ids = start.deep_copy(), []
        while len(ids) < 600:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed, new = np.flatnonzero(mask), rng.choice(endings)
            if len(allowed) < 200 or rng.random() < 0.7 or matcher.validate_tokens(new) < len(new):
                new = rng.choices(allowed.tolist(), weights[allowed])
            if new == [tokens.eos_token]:
                assert not matcher.get_error()
                yield ids
                break
            assert matcher.consume_tokens(new), matcher.get_error()
            ids += new


def check_calls(message):
    for call in message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return [call.function.name for call in message.tool_calls]


@pytest.mark.parametrize("name", ALL)
def test_a_required_call_is_made_with_valid_arguments(name):
    family = ALL[name]
    reply = family.reply(STRICT, "required")
    matcher, called = matcher_of(family, reply), set()
    assert accepts(family, matcher, family.call.replace("weather", "weather_2"))
    assert accepts(family, matcher, family.thought + family.call)
    assert not accepts(family, matcher, family.thought + family.answer.format("No."))
    for ids in walks(family, matcher, 30):
        message = family.parse(ids, reply)
        assert message.tool_calls, family.tokenizer.decode(ids, skip_special_tokens=False)
        assert not message.content
        called.update(check_calls(message))
    assert called >= set(SCHEMAS) - {"weather_2"}


@pytest.mark.parametrize("name", ALL)
def test_a_named_tool_is_called_once(name):
    family = ALL[name]
    reply = family.reply(STRICT, tool("plan"))
    outputs = list(walks(family, matcher_of(family, reply), 12))
    assert outputs
    assert all(check_calls(family.parse(ids, reply)) == ["plan"] for ids in outputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_tool_is_enforced_only_once_it_is_called(name):
    family = FAMILIES[name]
    assert family.reply(TOOLS, "auto").grammar(None) is None
    reply = family.reply(STRICT, "auto")
    matcher = matcher_of(family, reply)
    assert accepts(family, matcher, family.thought + family.answer.format("No {need} <b>."))
    assert accepts(family, matcher, family.thought + family.call)
    assert not accepts(family, matcher, family.call.replace("2", "two"))
    if name not in ("gpt-oss", "llama-3"):
        assert accepts(family, matcher, "I will.\n" + family.call)
    for ids in walks(family, matcher, 12):
        check_calls(family.parse(ids, reply))


@pytest.mark.parametrize("tools", [None, STRICT], ids=["alone", "with tools"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_response_format_applies_after_the_reasoning(name, tools):
    family = FAMILIES[name]
    reply = family.reply(tools)
    matcher = matcher_of(family, reply, GuidedDecodingParams(json=PERSON))
    answer = family.answer.format('{"name": "Ann", "age": 3}')
    assert accepts(family, matcher, answer)
    assert accepts(family, matcher, family.thought + answer)
    assert accepts(family, matcher, family.thought + family.call) == bool(tools)
    for ids in walks(family, matcher, 10):
        message = family.parse(ids, reply, guided=True)
        if not check_calls(message):
            jsonschema.validate(json.loads(message.content), PERSON)


def test_the_prompt_may_have_opened_or_closed_the_reasoning():
    qwen, guided = FAMILIES["qwen"], GuidedDecodingParams(grammar='start: " a"')
    opened, shut = (qwen.reply(begun=begun) for begun in ("<think>\n", "<think>\n\n</think>\n\n"))
    for reply, reasoning in ((opened, True), (shut, False)):
        for ids in walks(qwen, matcher_of(qwen, reply, guided), 5):
            assert (qwen.tokenizer.control_tokens["</think>"] in ids) == reasoning
            assert qwen.parse(ids, reply, guided=True).content == " a"


@pytest.mark.parametrize("name", ["qwen", "qwen-3.5", "gemma-4"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name):
    family, schema = FAMILIES[name], closed(ids={"type": "array", "uniqueItems": True})
    matcher_of(family, family.reply([tool("f", schema)], "required"))
    try:
        grammar = family.reply([tool("f", schema, strict=True)], "required").grammar(None)
        error = start_matcher(vocabulary(family), grammar).get_error()
    except InputError as refusal:
        error = str(refusal)
    assert "uniqueItems" in error


@pytest.mark.parametrize("name", ["qwen-3.5", "gemma-4"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(a={"$ref": "other.json"}), "nothing is fetched"),
        (closed(a={"type": "string", "maxLength": "many"}), "no valid JSON schema"),
        ({"properties": 3}, "no valid JSON schema"),
        (closed(a={"description": "x" * 2**18}), "the limit"),
    ],
)
def test_bad_parameters_are_refused(name, schema, message):
    with pytest.raises(InputError, match=message):
        FAMILIES[name].reply([tool("f", schema)], "required").grammar(None)
