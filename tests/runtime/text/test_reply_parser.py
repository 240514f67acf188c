"""Reading reasoning and tool calls."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import InputError
from llmctl.runtime.text.message import AssistantMessage, MessageCursor
from llmctl.runtime.text.replies.formats import CALLS, fit_messages
from llmctl.runtime.text.replies.parser import ReplyParser
from tests.reply_cases import ARGUMENTS, FAMILIES, TOOLS, USER, Family, calls_of, tool

CALL, NOW = ("weather", ARGUMENTS), ("now", "{}")
each_family = pytest.mark.parametrize("name", CALLS)


@each_family
def test_a_family_is_known_by_its_template_and_read(name):
    family = FAMILIES[name]
    reply = family.reply(TOOLS)
    assert reply.calls is CALLS[name]
    for thought in {"", family.thought}:
        message = family.parse(thought + family.call, reply)
        assert (message.content, calls_of(message)) == ("", [CALL])
        assert message.reasoning_content == ("Hm." if thought else None)
        message = family.parse(thought + family.answer.format("It is {warm} < é.\n"), reply)
        assert (message.content, message.tool_calls) == ("It is {warm} < é.\n", [])
    assert not family.parse(family.call, family.reply()).tool_calls


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "output", "content", "calls"),
    [
        ("llama-3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
        ("llama-3", '{"name": "now"}; ' + FAMILIES["llama-3"].call, "", [NOW, CALL]),
        ("llama-3", ' {"name": "Ann", "parameters": {}}', None, []),
        ("llama-3", '{"age": 3, "name": "now"}', None, []),
        ("llama-3", "<|python_tag|>print(1)", "print(1)", []),
        ("qwen", f"I will.\n\n{FAMILIES['qwen'].call}\n{FAMILIES['qwen'].call}\n", "I will.", [CALL, CALL]),
        ("qwen", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call> Done.', "Done.", [NOW]),
        (
            "qwen",
            r'<tool_call>{"name":"f","arguments":{"a":"\\\"}</tool_call>"}}',
            "",
            [("f", r'{"a":"\\\"}</tool_call>"}')],
        ),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>', "", [("f", '{"a": [1')]),
        ("qwen", "Use <tool_call> to call.</tool_call>", None, []),
        ("qwen", '<tool_call>\n{"name": "wea', None, []),
        (
            "qwen-3.5",
            xml(city='7\n "x" \n', days="None"),
            "",
            [("weather", r'{"city": "7\n \"x\" \n", "days": null}')],
        ),
        (
            "qwen-3.5",
            xml(a="True", b='[1,{"c":2}]', c="NaN"),
            "",
            [("weather", '{"a": true, "b": [1, {"c": 2}], "c": "NaN"}')],
        ),
        (
            "qwen-3.5",
            "<tool_call>\n<function=weather>\n<parameter=city>\nLi",
            "",
            [("weather", '{"city": "Li')],
        ),
        ("mistral", "So.[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]now{}", "So.", [NOW, NOW]),
        (
            "mistral-nemo",
            '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "x"}, {"name": "now"}]',
            "",
            [NOW, NOW],
        ),
        ("granite-3", f'<|tool_call|>[{{"arguments": {ARGUMENTS}, "name": "weather"}}]', "", [CALL]),
        ("granite-3", '[{"name": "now", "arguments": {}}]', "", [NOW]),
        ("granite-3", "[1] See <tool", None, []),
        ("granite-3", "<think>a</think> <response>Yes.</response>", "Yes.", []),
        (
            "gemma-4",
            '<|tool_call>call:f{a:[1.5,{b:<|"|>x:,}"<|"|>}],<|"|>c d<|"|>:None,e:"y}"}<tool_call|>',
            "",
            [("f", r'{"a": [1.5, {"b": "x:,}\""}], "c d": null, "e": "y}"}')],
        ),
        ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "", [NOW]),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + FAMILIES["gpt-oss"].call,
            "Wait.",
            [CALL],
        ),
        ("gpt-oss", "No header.", None, []),
        ("gpt-oss", "<|channel|>fin", "", []),
    ],
)
def test_what_models_also_write(name, output, content, calls):
    message = FAMILIES[name].parse(output, FAMILIES[name].reply(TOOLS))
    assert (message.content, calls_of(message)) == (output if content is None else content, calls)


def pieces_of(family):
    whole = family.thought + family.call + family.answer + family.special + family.plain
    return sorted({*re.findall(r"<[^<>]+>|\[[/A-Z_]+\]|\"\w+\"|\w+|.", whole), *'{}[]"\\ \né', "now"})


@each_family
@settings(max_examples=60)
@given(data=st.data())
def test_any_split_of_a_stream_gives_the_unstreamed_message(name, data):
    family = FAMILIES[name]
    reply, parts = family.reply(TOOLS), [family.call, family.thought, family.answer.format("a ")]
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=4)))
    for at, size, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 9), st.sampled_from(pieces_of(family))))
    ):
        text = text[:at] + piece + text[at + size :]
    text, guided = reply.markers.signed(text), data.draw(st.booleans())
    whole = AssistantMessage()
    ReplyParser(reply, whole, guided=guided).feed(text, last=True)
    json.dumps(whole.as_dict(), ensure_ascii=False).encode()  # No sign is left.

    for cuts in (range(len(text)), sorted(data.draw(st.lists(st.integers(0, len(text)))))):
        message, cursor, deltas = AssistantMessage(), MessageCursor(), []
        parser = ReplyParser(reply, message, guided=guided)
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            parser.feed(text[start:end], last=end is None)
            deltas.append(cursor.news(message))
        assert message == whole
        for key in ("content", "reasoning_content"):
            assert "".join(delta.get(key, "") for delta in deltas) == (getattr(whole, key) or "")
        calls = {}
        for entry in (entry for delta in deltas for entry in delta.get("tool_calls", ())):
            assert ("id" in entry) == (entry["index"] not in calls)
            calls.setdefault(entry["index"], [entry["function"].get("name"), ""])
            calls[entry["index"]][1] += entry["function"]["arguments"]
        assert list(map(tuple, calls.values())) == calls_of(whole)


@each_family
def test_arguments_are_streamed_before_their_call_ends(name):
    family, message = FAMILIES[name], AssistantMessage()
    reply = family.reply(TOOLS)
    ReplyParser(reply, message).feed(reply.markers.signed(family.call.partition("Lima")[0] + "Li"))
    assert calls_of(message) == [("weather", '{"city": "Li')]


def test_the_prompt_says_whether_the_model_is_reasoning():
    qwen, output = FAMILIES["qwen"], "a</think>\n\nb"

    def parts(**options):
        message = qwen.parse(output, qwen.reply(**options))
        return message.reasoning_content, message.content

    def continued(content):
        return {
            "messages": [*USER, {"role": "assistant", "content": content}],
            "continue_final_message": True,
        }

    assert parts(begun="<think>\n") == parts(**continued("<think>So")) == ("a", "b")
    assert parts() == parts(begun="<think>\n\n</think>\n\n") == parts(**continued("So")) == (None, output)
    assert parts(messages=[{"role": "user", "content": "<think>"}]) == (None, output)


def test_text_that_only_spells_a_marker_is_text():
    qwen = FAMILIES["qwen"]
    ids = [
        token
        for piece in ("<think>", "a</th", "ink>b", "</think>", "c")
        for token in qwen.tokenizer.encode(piece)
    ]
    message = qwen.parse(ids, qwen.reply())
    assert (message.reasoning_content, message.content) == ("a</think>b", "c")


@pytest.mark.parametrize("name", ["qwen", "mistral"])
def test_stop_strings_cut_the_message_as_they_cut_the_text(name):
    family = FAMILIES[name]
    reply, output = family.reply(TOOLS), f"{family.thought}So.{family.call}"
    message = family.parse(output, reply, stop=[".x", ".\n</think>x", "days"])
    assert (message.reasoning_content, message.content) == ("Hm.", "So.")
    assert calls_of(message) == [("weather", '{"city": "Lima", "')]
    message = family.parse(output, reply, stop=["<tool_call>", "[TOOL_CALLS]"], skip_special_tokens=False)
    assert (message.content, message.tool_calls) == ("So.", [])


def test_calls_past_the_first_are_dropped_unless_parallel():
    qwen = FAMILIES["qwen"]
    assert calls_of(qwen.parse(qwen.call * 2, qwen.reply(TOOLS, parallel=False))) == [CALL]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "string"}, "7"),
        ({"enum": ["7"]}, "7"),
        ({"$ref": "#/$defs/text"}, "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7"),
        ({"type": ["string", "integer"]}, 7),
        ({"$ref": "#/properties/city"}, 7),
        ({"anyOf": 3}, 7),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, expected):
    family, parameters = (
        FAMILIES["qwen-3.5"],
        {"properties": {"city": schema}, "$defs": {"text": {"type": "string"}}},
    )
    (call,) = family.parse(xml(city=7), family.reply([tool("weather", parameters)])).tool_calls
    assert json.loads(call.function.arguments) == {"city": expected}


def test_earlier_calls_are_fitted_to_the_template():
    call = {"id": "call_0123456789", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "content": "Hi", "tool_calls": []},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "dry"},
    ]
    plain, calling, result = fit_messages("[TOOL_CALLS] tool_calls", messages)
    assert plain == {"role": "assistant", "content": "Hi"}
    assert (calling["content"], calling["tool_calls"][0]["function"]["arguments"]) == ("", {"a": 1})
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"]
    assert re.fullmatch("[a-zA-Z0-9]{9}", result["tool_call_id"])
    granite = fit_messages("<|tool_call|> <|start_of_role|> content", messages)
    assert granite[1]["content"] == '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'
    both = {**messages[1], "content": "Wait.", "reasoning_content": "Hm."}
    assert fit_messages("<|channel|><|message|> tool_calls", [both])[0]["content"] == ""
    assert fit_messages("content", messages)[1]["content"] == '[{"name": "f", "arguments": {"a": 1}}]'
    assert fit_messages("content tool_calls", messages) == messages


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        (TOOLS, "any", "tool_choice must be"),
        (TOOLS, {"function": "now"}, "tool_choice must be"),
        (TOOLS, tool("later"), "names 'later', but the tools are weather, now"),
        (None, "required", "there are no tools"),
        ([*TOOLS, tool("a b")], "auto", "tool 3 must be"),
        ([tool("f", [1])], "required", "tool 1 must be"),
        (TOOLS, "auto", "no format for tool calls"),
    ],
)
def test_a_wrong_choice_is_refused(tools, choice, message):
    with pytest.raises(InputError, match=message):
        Family("").reply(tools, choice)
