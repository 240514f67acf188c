"""`LLM` and its executor share nothing but messages, so both work the same if those travel as bytes."""

import pickle

import msgspec
import pytest
import torch

from llmctl import LLM, FailedOutput, SamplingParams
from llmctl.api import thread_client
from llmctl.runtime.executor import wire
from llmctl.runtime.executor.messages import Order, Update
from tests.lora_cases import KINDS, save_adapter

OPTIONS = {"backend": "torch", "dtype": "float32", "max_beam_width": 2}


class ThroughBytes:
    """Offers only what a connection to another process could."""

    def __init__(self, executor):
        def there(order):
            return wire.decode(wire.encode(order), Order)

        def back(update):
            return wire.decode(wire.encode(update), Update)

        self.handle = lambda order: back(executor.handle(there(order)))
        self.step, self.cancel_all = lambda: back(executor.step()), lambda: back(executor.cancel_all())
        self.close, self._has_work = executor.close, lambda: executor.has_work

    has_work = property(lambda self: self._has_work())


def everything(folder, adapter):
    def plain(output):
        if isinstance(output, FailedOutput):
            return output.error
        parts = [
            (one.text, one.token_ids, one.finish_reason, one.logprobs, one.top_logprobs)
            for one in output.outputs
        ]
        return parts, output.prompt_logprobs, output.prompt_top_logprobs, output.cached_tokens

    with LLM(folder, kv_cache_config={"event_buffer_max_size": 9}, **OPTIONS) as llm:
        text = llm.generate("Hello", SamplingParams(max_tokens=40, ignore_eos=True)).outputs[0].text
        kinds = [
            {"stop": next(each for each in text[5:] if each.isascii()), "ignore_eos": True, "max_tokens": 40},
            {"n": 2, "temperature": 1, "seed": 2**80, "top_logprobs": 2, "prompt_logprobs": True},
            {"beam_width": 2, "logprobs": True},
            {
                "repetition_penalty": 1.5,
                "logit_bias": {3: 2},
                "bad_words": "ab",
                "min_tokens": 3,
                "max_tokens": 9,
            },
            {"bad_token_ids": range(272)},
            {"guided_decoding": {"json_object": True}},
            {"guided_decoding": {"regex": "("}},
        ]
        results = [plain(llm.generate(["Hello"], SamplingParams(**options))[0]) for options in kinds]
        results.append(plain(llm.generate("Hello", lora_request=adapter)))
        endless = llm.submit("Hello", SamplingParams(max_tokens=10**30, ignore_eos=True))
        events = llm.get_kv_cache_events()
        endless.cancel()
        return results, endless.result().outputs[0].finish_reason, events


def test_every_kind_of_request_crosses_as_bytes(tiny_llama, tmp_path, monkeypatch):
    adapter = save_adapter(tiny_llama, tmp_path / "adapter", **KINDS["all"])
    expected, start = everything(tiny_llama, adapter), thread_client.ThreadClient.__init__

    def start_remote(self, started):
        started.executor = ThroughBytes(started.executor)
        start(self, started)

    monkeypatch.setattr(thread_client.ThreadClient, "__init__", start_remote)
    assert everything(tiny_llama, adapter) == expected
    assert expected[0][0][0][0][2] == "stop"
    assert expected[2]


def test_a_message_holds_only_data():
    tensors = [torch.randn(3, 5).bfloat16().T, torch.arange(9)[1::2], torch.ones(2, 2).half()]
    for sent, arrived in zip(tensors, wire.decode(wire.encode(tensors), list[torch.Tensor]), strict=True):
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="not plain data"):
        wire.encode(len)
    with pytest.raises(msgspec.DecodeError):
        wire.decode(pickle.dumps(len), Order)
