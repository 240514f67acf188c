"""OpenAI's own client against a real server, compared with `LLM` and with `transformers`."""

import json
import random

import openai
import pytest
import torch
from transformers import AutoTokenizer

from llmctl import SamplingParams
from llmctl.runtime.text.tokenizer import load_tokenizer
from llmctl.serve.logprobs import Spellings
from llmctl.serve.protocol.requests import ChatCompletion, Completion
from llmctl.serve.sampling import model_defaults, sampling_params
from tests.runtime.text.conftest import sentencepiece_folder  # noqa: F401
from tests.serve.servers import events_of
from tests.tiny_models import reference_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich 🙂"}]


def random_settings(seed):
    rng = random.Random(seed)
    choices = {
        "n": 3,
        "top_p": 0.8,
        "top_k": 20,
        "min_p": 0.05,
        "min_tokens": 4,
        "ignore_eos": True,
        "stop": ["a", "e", "Z", "7"],
        "stop_token_ids": list(range(20)),
        "logit_bias": {"70": 3.0, "256": 2.5},
        "presence_penalty": 0.5,
        "frequency_penalty": -0.3,
        "repetition_penalty": 1.2,
        "bad_words": ["g"],
        "skip_special_tokens": False,
        "include_stop_str_in_output": True,
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.4}
    return {
        "max_tokens": rng.randint(5, 24),
        "temperature": rng.choice([0, 0.7, 1.3]),
        "seed": seed,
        **chosen,
    }


def joined(chunks, text_of):
    """Each choice's text and finish reason, of which only its last chunk may have one."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert not reasons.get(choice.index)
        texts[choice.index] = texts.get(choice.index, "") + (text_of(choice) or "")
        reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in sorted(texts)]


@pytest.mark.parametrize("seed", range(8))
def test_a_completion_streamed_equals_unstreamed_equals_llm(server, llm, seed):
    settings, prompts = random_settings(seed), ["Hello", "Grüß dich 🙂"]
    expected = llm.generate(prompts, SamplingParams(**settings), use_tqdm=False)
    outputs = [output for request in expected for output in request.outputs]
    request = {"model": "tiny", "prompt": prompts, "extra_body": settings}
    whole = server.client.completions.create(**request)
    chunks = list(
        server.client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    assert (
        joined([whole], lambda choice: choice.text)
        == joined(chunks, lambda choice: choice.text)
        == [(output.text, output.finish_reason) for output in outputs]
    )
    assert not chunks[-1].choices
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == sum(len(request.prompt_token_ids) for request in expected)
        assert usage.completion_tokens == sum(len(output.token_ids) for output in outputs)


@pytest.mark.parametrize("seed", range(8, 14))
def test_a_chat_streamed_equals_unstreamed_equals_llm(server, llm, seed):
    settings = random_settings(seed)
    outputs = llm.chat(MESSAGES, SamplingParams(**settings)).outputs
    request = {"model": "tiny", "messages": MESSAGES, "extra_body": settings}
    whole = server.client.chat.completions.create(**request)
    chunks = list(server.client.chat.completions.create(**request, stream=True))
    assert (
        joined([whole], lambda choice: choice.message.content)
        == joined(chunks, lambda choice: choice.delta.content)
        == [(output.text, output.finish_reason) for output in outputs]
    )
    assert (whole.object, {chunk.object for chunk in chunks}) == (
        "chat.completion",
        {"chat.completion.chunk"},
    )
    assert whole.choices[0].message.role == chunks[0].choices[0].delta.role == "assistant"


def test_echo_scores_batches_of_token_ids_as_transformers_does(server, tiny_llama):
    prompts = [[5, 200, 31, 7, 99, 140], [9, 8], [3]]
    request = {
        "model": "tiny",
        "prompt": prompts,
        "echo": True,
        "logprobs": 1,
        "temperature": 0,
        "seed": 1234,
    }
    answer, model = server.client.completions.create(**request, max_tokens=1), reference_model(tiny_llama)
    bare = server.client.completions.create(**request, max_tokens=0)
    for prompt, choice, alone in zip(prompts, answer.choices, bare.choices, strict=True):
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1).detach()
        own = [*expected[range(len(prompt) - 1), prompt[1:]].tolist(), expected[-1].max().item()]
        assert choice.logprobs.token_logprobs == pytest.approx([None, *own], abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)
        assert alone.logprobs.tokens == choice.logprobs.tokens[:-1]
    assert bare.usage.completion_tokens == 0


def test_streamed_logprobs_add_up_and_point_into_the_text(server):
    letters = {str(token): 30 for token in range(64, 90)}
    request = {
        "model": "tiny",
        "prompt": "né?",
        "echo": True,
        "logprobs": 3,
        "seed": 1,
        "logit_bias": letters,
    }
    whole = server.client.completions.create(**request).choices[0]
    parts = [chunk.choices[0] for chunk in server.client.completions.create(**request, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    for name in ("tokens", "text_offset", "token_logprobs"):
        streamed = [item for part in parts for item in getattr(part.logprobs, name)]
        assert streamed == pytest.approx(getattr(whole.logprobs, name), abs=1e-4)
    assert whole.logprobs.tokens[:4] == ["n", r"bytes:\xc3", r"bytes:\xa9", "?"]
    assert [whole.text[at] for at in whole.logprobs.text_offset[3:]] == whole.logprobs.tokens[3:]
    assert len(whole.logprobs.tokens) == 4 + 16
    assert all(len(top) in (3, 4) for top in whole.logprobs.top_logprobs[1:])


def test_a_chats_logprobs_hold_the_bytes_of_its_text(server, llm):
    settings = {"max_tokens": 30, "temperature": 1, "seed": 3, "top_logprobs": 2, "logprobs": True}
    expected = llm.chat(MESSAGES, SamplingParams(**settings, skip_special_tokens=False)).outputs[0]
    choice = server.client.chat.completions.create(model="tiny", messages=MESSAGES, **settings).choices[0]
    content = choice.logprobs.content
    assert [each.logprob for each in content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert {len(each.top_logprobs) for each in content} == {2}
    spelled = [each for each in content if not each.token.startswith("token_id:")]
    assert b"".join(bytes(each.bytes) for each in spelled).decode(errors="replace").startswith(expected.text)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(sentencepiece_folder):  # noqa: F811
    tokenizer = load_tokenizer(sentencepiece_folder)
    spell, text = Spellings(tokenizer).of, "ab a 🙂é b"
    assert b"".join(spell(token).raw for token in tokenizer.encode(text)) == f"<s> {text}".encode()


def test_parts_names_and_developer_messages(server, tiny_llama):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {**MESSAGES[1], "name": "ann"},
    ]
    expected = AutoTokenizer.from_pretrained(tiny_llama).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    body = {"messages": messages, "max_completion_tokens": 2, "return_token_ids": True, "ignore_eos": True}
    choice = server.call("/v1/chat/completions", body)[1]["choices"][0]
    assert (choice["prompt_token_ids"], len(choice["token_ids"])) == (expected["input_ids"], 2)
    assert server.call("/tokenize", {"messages": messages})[1]["tokens"] == expected["input_ids"]


def test_tokenize_and_detokenize(server):
    _, answer = server.call("/tokenize", {"model": "tiny", "prompt": "é<|end|>"})
    assert (answer["count"], answer["max_model_len"]) == (3, 2048)
    assert server.call("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": "é<|end|>"})


def test_adapters_are_models(server, llm, adapter, tiny_llama):
    listed = [(each.id, each.parent, each.root) for each in server.client.models.list()]
    assert listed == [("tiny", None, str(tiny_llama)), ("tuned", "tiny", str(tiny_llama))]
    assert server.client.models.retrieve("tuned").id == "tuned"
    texts = [
        server.client.completions.create(model=name, prompt="Hello", temperature=0).choices[0].text
        for name in ("tiny", "tuned")
    ]
    params = SamplingParams(max_tokens=16)
    assert texts == [
        llm.generate("Hello", params, lora_request=each).outputs[0].text for each in (None, adapter)
    ]
    assert texts[0] != texts[1]
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        server.client.completions.create(model=str(adapter.lora_path), prompt="Hello")


def test_usage_and_metrics_count_cached_tokens(server):
    names = ["prompt_tokens_total", "prompt_tokens_cached_total", "generation_tokens_total"]
    names.append("time_to_first_token_seconds_count")
    server.wait_until_idle()
    before = list(map(server.metric, names))
    body = {
        "prompt": list(range(100, 200)),
        "max_tokens": 3,
        "ignore_eos": True,
        "logprobs": None,
        "stop": None,
    }
    assert server.call("/v1/completions", body)[1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events_of(server.call("/v1/completions", {**body, "stream": True, "stream_options": options})[1])
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 3)
    assert chunks[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 99}
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [200, 99, 6, 2]
    assert 0 < server.metric("prefix_cache_hit_ratio") < 1


def test_defaults_are_the_models_and_else_openais(tmp_path):
    def params(body, **config):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        found = sampling_params(body, model_defaults(tmp_path))
        return found.max_tokens, found.temperature, found.top_p, found.top_k

    completion, chat = Completion(prompt="a"), ChatCompletion(messages=MESSAGES)
    assert params(completion) == (16, 1, None, None)
    assert params(chat, do_sample=False, top_p="wrong") == (None, 0, None, None)
    assert params(chat, temperature=0.6, top_p=0.9, top_k=20, max_new_tokens=900) == (900, 0.6, 0.9, 20)
    own = Completion(prompt="a", temperature=0, top_k=-1, max_tokens=7)
    assert params(own, temperature=0.6, top_k=20, max_new_tokens=90) == (7, 0, None, -1)
