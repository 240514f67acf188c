"""What one request does never reaches another that shares its step, its prefix or the adapters' pool."""

import json

import pytest
from safetensors.torch import load_file, save_file

from llmctl import LLM, InputError, LoRARequest, SamplingParams
from llmctl.api.prompts import checked_prompts
from llmctl.runtime.scheduler import sample_plan
from llmctl.runtime.text.conversation import checked_messages
from tests.lora_cases import KINDS, save_adapter
from tests.runtime.fake_runner import fake_executor
from tests.runtime.helpers import drain, start
from tests.tiny_models import save_tiny_model


def tokens(request):
    return [output.token_ids for output in request.outputs]


def test_beams_may_straddle_two_groups_of_rows(monkeypatch):
    """Each group returns as many candidates as its most demanding row needs."""
    monkeypatch.setattr(sample_plan, "ROWS_AT_ONCE", 2)
    executor = fake_executor({"max_seq_len": 48, "max_beam_width": 3, "max_batch_size": 8}, {})
    search = SamplingParams(beam_width=3, n=3, max_tokens=6, ignore_eos=True)
    alone = executor.submit([2, 3], search)
    drain(executor)
    executor.submit([4], SamplingParams(top_logprobs=12, max_tokens=20, ignore_eos=True))
    beside = executor.submit([2, 3], search)
    drain(executor)
    assert tokens(beside) == tokens(alone)


@pytest.mark.parametrize("options", [{}, {"n": 2}, {"beam_width": 2}])
def test_an_overflow_spares_a_request_with_the_same_prefix(tmp_path, options):
    """Token 9 overflows in the first layer. Attention then spreads NaN to the tokens before it."""
    file = save_tiny_model(tmp_path, num_hidden_layers=3) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][9, 0] = 50
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"][0, 0] = 200
    save_file(tensors, file, {"format": "pt"})
    build = {"tokens_per_block": 16, "max_beam_width": 2, "max_batch_size": 4}
    executor = start(tmp_path, dtype="float16", build=build)
    shared, params = [1, 2, 3] * 6, SamplingParams(max_tokens=4, **options)
    bad, good = executor.submit([*shared, 9, 4], params), executor.submit(shared, params)
    with pytest.raises(InputError, match="overflow float16"):
        drain(executor)
    drain(executor)
    executor.reset_prefix_cache()
    alone = executor.submit(shared, params)
    drain(executor)
    assert bad.outputs[0].finish_reason == "error"
    assert tokens(good) == tokens(alone)


def test_an_adapter_that_cannot_be_used_fails_alone(tiny_llama, tmp_path):
    """The huge one is finite as stored. In the pool it would be infinite, and 0 times that is NaN."""
    huge = save_adapter(tiny_llama, tmp_path / "huge", **{**KINDS["all"], "lora_alpha": 10**7})
    adapters = [huge, LoRARequest("long", 2, "a" * 5000), LoRARequest("nul", 3, "a\0b"), None]
    with LLM(tiny_llama, backend="torch", dtype="float16", max_batch_size=4, max_seq_len=48) as llm:
        *bad, good = llm.generate(["Hello"] * 4, lora_request=adapters)
        assert tokens(good) == tokens(llm.generate("Hello"))
    assert "overflow float16; set dtype: bfloat16" in bad[0].error
    assert [each.outputs[0].finish_reason for each in bad] == ["error"] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"stop": "a" * (2**20 + 1)},
        {"stop": ["a"] * (2**16 + 1)},
        {"bad_words": ["a" * 2**10] * (2**10 + 1)},
        {"stop_token_ids": range(10**12)},
        {"bad_token_ids": [range(2**19)] * 2**19},
        {"logit_bias": dict.fromkeys(range(2**19 + 1), 1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_list_beyond_its_limit_is_refused(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} .* more than .*, the limit"):
        SamplingParams(**options)


def test_a_conversation_of_too_many_messages_is_refused(tmp_path):
    messages = [{"role": "user", "content": "a"}] * (2**16 + 1)
    (file := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    with pytest.raises(InputError, match=r"chat\.jsonl:1: .* 65,536 messages"), checked_prompts(file):
        pass
    with pytest.raises(InputError, match="65,536 messages"):
        checked_messages(messages)
