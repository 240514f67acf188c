"""Conversations against `transformers`' `apply_chat_template`."""

import dataclasses
import inspect
import random

import pytest
from transformers import AutoTokenizer

from llmctl import InputError
from llmctl.runtime.text.tokenizer import load_tokenizer
from tests.tiny_models import byte_tokenizer

TURNS = """
{%- set state = namespace(turns=0) %}
{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}
{% for m in messages %}
  {% set state.turns = state.turns + 1 %}
<|{{ m.role }}|>{{ state.turns }}{{ m.name }}{{ m.tool_call_id }}
  {% if m.reasoning_content and think %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {% if m.content is string %}{{ m.content | trim if trimmed else m.content }}{% else %}
    {% for part in m.content %}({{ part.text }}){% endfor %}
  {% endif %}
  {% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson(indent=1) }}{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""
TEMPLATES = {"default": TURNS, "tool_use": "{{ tools | tojson }}" + TURNS, "rag": "RAG" + TURNS}
USER = [{"role": "user", "content": "Hi"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]


def weather(city: str) -> str:
    """Looks up the weather.

    Args:
        city: Where.
    """


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """Ours as a second start loads it, and theirs, with several templates."""
    folder, tokenizer = tmp_path_factory.mktemp("named"), byte_tokenizer()
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        load_tokenizer(folder)
        return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def random_chat(rng):
    def text():
        return "".join(rng.choices(["a", " ", "é", "\n", "<b>", '"', "<|end|>"], k=rng.randrange(5)))

    def maybe(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.35}

    calls = [{"id": "c1", "function": {"name": "f", "arguments": rng.choice([{"é": 1.5}, '{"a": 1}'])}}]
    messages = [
        {"role": rng.choice(["system", "user", "assistant", "tool"]), "content": text()}
        | maybe(content=[[{"type": "text", "text": text()} for _ in range(2)]], name=["Ann"])
        | maybe(tool_calls=[calls], tool_call_id=["c1"], reasoning_content=[text()])
        for _ in range(rng.randint(1, 4))
    ]
    if rng.random() < 0.2:
        del rng.choice(messages)["content"]
    options = maybe(
        tools=[[], [{"type": "function", "function": {"name": "<é>"}}], [weather]],
        documents=[[{"title": "T", "text": text()}]],
        chat_template=["rag", "default", "own" + TURNS],
        continue_final_message=[True, True, False],
        think=[True, False],
        trimmed=[True],
        eos_token=["END"],
    )
    starts = not options.get("continue_final_message") or rng.random() < 0.1
    return messages, {**options, "add_generation_prompt": starts and rng.random() < 0.8}


def test_random_conversations_have_the_ids_of_transformers(named):
    (ours, theirs), rng, refused = named, random.Random(0), 0
    for _ in range(500):
        messages, options = random_chat(rng)
        try:
            expected = theirs.apply_chat_template(messages, return_dict=False, **options)
        except ValueError:
            refused += 1
            with pytest.raises(InputError, match="continue_final_message"):
                ours.chat(messages, **options)
        else:
            assert ours.chat(messages, **options) == expected, (messages, options)
    assert 0 < refused < 50


@pytest.mark.parametrize(
    "options", [{"truncation": True, "max_length": 3}, {"sanitize_control_tokens": True}, {"tokenize": True}]
)
def test_options_that_shape_the_ids_are_those_of_transformers(named, options):
    (ours, theirs), messages = named, [{"role": "user", "content": "a <|end|> b"}]
    if not options.keys() <= inspect.signature(theirs.apply_chat_template).parameters.keys():
        pytest.skip("this release of transformers lacks the option")
    expected = theirs.apply_chat_template(messages, return_dict=False, add_generation_prompt=True, **options)
    assert ours.chat(messages, **options) == expected


def test_messages_as_clients_write_them(named):
    reply = dataclasses.make_dataclass("Reply", ["role", "content", "tool_calls", "reasoning"])
    assert named[0].chat([reply("assistant", None, None, "hm")], think=True) == named[0].chat(
        [{"role": "assistant", "reasoning_content": "hm"}], think=True
    )
    ids = named[0].chat([reply("assistant", "", None, "hm")], think=True, continue_final_message="reasoning")
    assert named[0].decode(ids).endswith("<think>hm")


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ '' + m.content }}", "{{ m.content if m.content is string else '' }}"]
)
def test_text_parts_are_joined_for_a_template_that_takes_only_strings(named, body):
    template = "{% for m in messages %}" + body + "{% endfor %}"
    assert named[0].decode(named[0].chat(PARTS, chat_template=template)) == "a\nb"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}], {}, "text only"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "text only"),
        ([{"role": "user", "content": [{"image": "a.png"}]}], {}, "text only"),
        ([{"role": "user", "content": [{"type": "x", "content": [{"type": "image"}]}]}], {}, "text only"),
        ([{"role": "user", "content": "a", "images": ["a.png"]}], {}, "text only"),
        ([{"role": "user", "content": object()}], {}, "only text"),
        ([{"content": "a"}], {}, "message 1 has no role"),
        ([{"role": "user", "content": "a" * 2**20}] * 17, {}, "characters"),
        (USER, {"tools": {"name": "f"}}, "tools must be a list"),
        (USER, {"tools": [lambda: 0]}, "can't be described"),
        (USER, {"chat_template": "tooluse"}, "tool_use"),
        (USER, {"chat_template": "{% if %}"}, "not valid Jinja"),
        (USER, {"chat_template": "{{ 1 / 0 }}"}, "refuses"),
        (USER, {"chat_template": "{{ namespace(__html__=1) }}"}, "can't hold"),
        (USER, {"chat_template": "{{ 1 }}", "continue_final_message": True}, "drops"),
        (USER, {"add_generation_prompt": "false"}, "true or false"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(named, messages, options, message):
    with pytest.raises(InputError, match=message):
        named[0].chat(messages, **options)
