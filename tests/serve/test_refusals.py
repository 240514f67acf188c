"""What the server refuses, and what it does about clients that go away."""

import contextlib
import json

import openai
import pytest

from llmctl.serve.guard import MAX_BODY_BYTES
from tests.serve.servers import ENDLESS, events_of, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.
HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def refusal(server, path, body, headers=None):
    status, answer = server.call(path, body, headers)
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    return status, answer["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1, "a"]}, "prompt: must be a string or"),
        ({"prompt": [[1], [272]]}, "outside the vocabulary"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "a" * 2048}, "maximum context length is 2048"),
        ({"max_tokens": 2047}, "maximum context length is 2048"),
        ({"max_tokens": 0}, "unless echo"),
        ({"max_tokens": "5"}, "max_tokens: "),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens is 9"),
        ({"n": 129}, "n: "),
        ({"n": 17}, "hold 16"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"temperature": float("nan")}, "temperature: "),
        ({"logprobs": 21}, "logprobs: "),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"999": 1}}, "outside the vocabulary"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"guided_regex": "(", "stream": True}, "regex"),
        ({"guided_json": {"type": "robot"}}, "robot"),
        ({"guided_json": {"description": "a" * 2**18}}, "262,144 characters"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "only one of"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "exactly one of"),
        ({"response_format": {"type": "json_schema"}}, "json_schema goes with"),
        ({"lora_path": "adapter"}, "can't honour the field 'lora_path'"),
        ({"\ud800": 1}, "can't honour"),
        ({"min_tokens": 2, "stop_token_ids": list(range(272)), "stream": True}, "every token is forbidden"),
    ],
)
def test_a_wrong_completion_is_a_400(server, fields, said):
    status, message = refusal(server, "/v1/completions", {"prompt": "Hello", **fields})
    assert (status, said in message) == (400, True), message


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "text only"),
        ({"chat_template": "{{ 1 }}"}, "can't honour"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template is not one"),
        ({"chat_template_kwargs": {"tokenizer_kwargs": {"a": 1}}}, "tokenizer_kwargs is not one"),
        ({"chat_template_kwargs": {"self": 1, "add_generation_prompt": "x"}}, "true or false"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "only one"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_wrong_conversation_is_a_400(server, path, fields, said):
    status, message = refusal(server, path, {"messages": HELLO, **fields})
    assert (status, said in message) == (400, True), message


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"n": %b}' % (b"9" * 5000)]
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert refusal(server, "/v1/completions", body)[0] == 400


def test_other_errors_have_the_same_shape(server):
    assert refusal(server, "/v1/embeddings", {})[0] == 404
    assert refusal(server, "/v1/completions", None)[0] == 405
    assert refusal(server, "/detokenize", {"tokens": [272]})[0] == 400
    assert "Content-Type" in refusal(server, "/tokenize", {"prompt": "a"}, {"Content-Type": "text/plain"})[1]


def test_the_key_guards_all_but_health(server):
    for path in ("/v1/models", "/metrics", "/openapi.json", "/tokenize", "/nothing"):
        for key in ("", "Bearer wrong", "Bearer \xe9"):
            assert refusal(server, path, None, {"Authorization": key})[0] == 401
    assert server.call("/health", headers={"Authorization": ""}) == (200, {"status": "ok"})
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_a_large_body_is_refused_before_it_is_read(server):
    assert refusal(server, "/v1/completions", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert refusal(server, "/v1/completions", chunks)[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_its_clients_go(server, stream):
    server.wait_until_idle()
    cancelled = server.metric("sequences_finished_total", reason="cancelled")
    with contextlib.ExitStack() as clients:
        for _ in range(2):  # The second has no token yet when it goes.
            clients.callback(server.start("/v1/completions", {**ENDLESS, "n": 8, "stream": stream}).close)
        wait_until(
            lambda: server.metric("num_requests_running") == server.metric("num_requests_waiting") == 8
        )
        assert server.metric("kv_cache_usage_ratio") > 0
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model="tiny", prompt="Hello")
    server.wait_until_idle()
    assert server.metric("sequences_finished_total", reason="cancelled") == cancelled + 16
    assert len(server.client.completions.create(model="tiny", prompt="Hello", n=16).choices) == 16


def test_a_client_that_reads_late_gets_everything(server):
    body = {"prompt": "Hi", "max_tokens": 60, "ignore_eos": True, "temperature": 0, "logprobs": 20, "n": 4}
    finished = server.metric("sequences_finished_total")
    with contextlib.closing(server.start("/v1/completions", json.dumps({**body, "stream": True}))) as late:
        wait_until(lambda: server.metric("sequences_finished_total") == finished + 4)
        choices = [event["choices"][0] for event in events_of(late.getresponse().read().decode())]
    for whole in server.call("/v1/completions", body)[1]["choices"]:
        assert "".join(each["text"] for each in choices if each["index"] == whole["index"]) == whole["text"]
