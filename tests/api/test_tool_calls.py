"""Tool calls, reasoning and structured output through `LLM` and `llmctl run`."""

import csv
import json
import re

import jsonschema
import pytest
from typer.testing import CliRunner

from llmctl import LLM, GuidedDecodingParams, InputError, SamplingParams
from llmctl.cli.app import app
from tests.guided_cases import PERSON, closing_bias, save_guided_model
from tests.reply_cases import FAMILIES, USER, tool

QWEN = FAMILIES["qwen"]
TOOLS = [tool("greet", PERSON), tool("now")]
NO_THINKING = {"begun": "<think></think>"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_guided_model(tmp_path_factory.mktemp("tools"), QWEN.original)


@pytest.fixture(scope="module")
def llm(folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        with LLM(folder, backend="torch", dtype="float32") as llm:
            yield llm


def sampled(llm, **options):
    bias = closing_bias(llm.tokenizer) | {llm.tokenizer.control_tokens["</think>"]: 4}
    return SamplingParams(temperature=1, seed=0, n=4, max_tokens=200, logit_bias=bias, **options)


def test_a_named_tool_is_called_after_the_reasoning_and_the_chat_goes_on(llm):
    choice, thinks = tool("greet"), {"begun": "<think>"}
    output = llm.chat(USER, sampled(llm), tools=TOOLS, tool_choice=choice, chat_template_kwargs=thinks)
    for one in output.outputs:
        (call,) = one.message.tool_calls
        assert (call.function.name, one.finish_reason, one.message.content) == ("greet", "stop", "")
        jsonschema.validate(json.loads(call.function.arguments), PERSON)
        assert (one.message.reasoning_content or "") == one.text.partition("</think>")[0].strip()
    assert any(one.message.reasoning_content for one in output.outputs)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    written = [*USER, one.message.as_dict(), result]
    as_object, as_dict = llm.chat([*USER, one.message, result]), llm.chat(written, tool_choice="none")
    expected = llm.get_tokenizer().apply_chat_template(written, add_generation_prompt=True, return_dict=False)
    assert llm.chat(written).prompt_token_ids == expected != as_dict.prompt_token_ids
    shown = f'"arguments": {json.dumps(json.loads(call.function.arguments), ensure_ascii=False)}'
    assert shown in llm.tokenizer.decode(as_object.prompt_token_ids)
    assert as_object.prompt_token_ids == as_dict.prompt_token_ids


def test_a_response_format_follows_the_reasoning(llm):
    params = sampled(llm, guided_decoding=GuidedDecodingParams(json=PERSON))
    for one in llm.chat(USER, params, chat_template_kwargs={"begun": "<think>"}).outputs:
        assert "</think>" in one.text
        jsonschema.validate(json.loads(one.message.content), PERSON)


def test_only_a_chat_has_a_message_and_none_hides_the_tools(llm):
    plain, hidden = llm.chat(USER), llm.chat(USER, tools=TOOLS, tool_choice="none")
    assert plain.prompt_token_ids == hidden.prompt_token_ids != llm.chat(USER, tools=TOOLS).prompt_token_ids
    assert plain.outputs[0].message.content == plain.outputs[0].text != ""
    assert llm.generate("Hi").outputs[0].message is None
    with pytest.raises(InputError, match="tool_choice must be"):
        llm.chat(USER, tools=TOOLS, tool_choice="any")


@pytest.fixture
def run(folder):
    def invoke(*flags, status=0, model=folder):
        common = ["run", "--model", str(model), "--backend", "torch", "--set", "dtype=float32"]
        result = CliRunner().invoke(app, [*common, *map(str, flags)])
        assert result.exit_code == status, result.stderr
        return result

    return invoke


def test_run_takes_a_schema_or_a_regex(run, tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON), "utf-16")
    printed = run("--json-schema", tmp_path / "person.json", "--max-tokens", 200, "Who?").stdout
    jsonschema.validate(json.loads(printed), PERSON)
    cut = run("--regex", r"\d{9}", "--max-tokens", 2, "How many?")
    assert re.fullmatch(r"\d+\n", cut.stdout)
    assert "raise --max-tokens" in cut.stderr


def test_run_refuses_a_bad_grammar_before_it_looks_for_the_model(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "text"}')
    for flags, message in [
        (["--json-schema", schema], "the JSON schema can't be used: Invalid type: text"),
        (["--json-schema", tmp_path / "none.json"], "no such file"),
        (["--json-schema", schema, "--regex", "a"], "not both"),
    ]:
        assert message in run(*flags, "Hi", status=2, model=tmp_path / "missing").stderr


def test_a_record_has_its_own_form_or_tools(run, llm, tmp_path):
    records = [
        {"prompt": "Well?", "guided_decoding": {"choice": ["Yes"]}},
        {"messages": USER, "tools": TOOLS, "tool_choice": tool("now"), "chat_template_kwargs": NO_THINKING},
    ]
    with open(tmp_path / "prompts.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [key for record in records for key in record])
        writer.writeheader()
        writer.writerows(
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in each.items()} for each in records
        )
    lines = run("--input", tmp_path / "prompts.csv", "--json", "--max-tokens", 200).stdout.splitlines()
    chosen, called = (json.loads(line)["outputs"][0] for line in lines)
    assert (chosen["text"], "message" in chosen) == ("Yes", False)
    expected = llm.generate(records[1], SamplingParams(max_tokens=200)).outputs[0].message.as_dict()
    expected["tool_calls"][0]["id"] = called["message"]["tool_calls"][0]["id"]
    assert called["message"] == expected


def get_weather(city: str) -> str:
    """Gets the current weather in a city.

    Args:
        city: The city's name.
    """
    return json.dumps({"city": city, "temperature_celsius": 17, "sky": "foggy"})


@pytest.mark.heavy
def test_granite_calls_a_tool_and_uses_its_result():
    messages, params = (
        [{"role": "user", "content": "What is the weather in Lima?"}],
        SamplingParams(max_tokens=60),
    )
    with LLM("ibm-granite/granite-3.1-1b-a400m-instruct", backend="torch", dtype="float32") as llm:
        for choice in ("required", "auto"):
            message = llm.chat(messages, params, tools=[get_weather], tool_choice=choice).outputs[0].message
            (call,) = message.tool_calls
            arguments = json.loads(call.function.arguments)
            assert (call.function.name, arguments, message.content) == ("get_weather", {"city": "Lima"}, "")
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": get_weather(**arguments)}]
        answer = llm.chat(messages, params, tools=[get_weather]).outputs[0].message
    print(answer)
    assert not answer.tool_calls
    assert "17" in answer.content
    assert "fog" in answer.content
