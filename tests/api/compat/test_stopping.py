import functools
import re

import pytest
import torch

from llmctl import LLM, SamplingParams
from tests.tiny_models import EOS, byte_tokenizer

LONG = "A prompt that is far longer than the sixteen tokens of a step."
decode = functools.partial(byte_tokenizer().decode, skip_special_tokens=True)


def one(llm, prompt=LONG, **options):
    return llm.generate(prompt, SamplingParams(**options)).outputs[0]


@pytest.mark.parametrize("include", [False, True])
def test_a_chunked_prompts_sample_ends_at_the_first_stop_word(llm, include):
    sampling = {"temperature": 0.8, "top_p": 0.95, "seed": 3, "max_tokens": 60, "ignore_eos": True}
    whole = one(llm, **sampling)
    word = re.findall("[!-~]{2}", whole.text)[1]
    cut = one(llm, stop=["never written", word], include_stop_str_in_output=include, **sampling)
    assert cut.text == whole.text[: whole.text.index(word)] + word * include
    assert (cut.finish_reason, cut.stop_reason) == ("stop", word)
    assert (whole.finish_reason, whole.stop_reason, whole.length) == ("length", None, 60)


def test_an_end_id_and_a_stop_token_differ_in_their_reason(llm, greedy):
    ids = greedy(LONG, 20)
    at = next(at for at in range(2, 20) if decode(ids[at]).isalnum() and ids[at] not in ids[:at])
    ended, stopped = one(llm, end_id=ids[at]), one(llm, stop_token_ids=[ids[at]])
    assert (ended.text, ended.finish_reason, ended.stop_reason) == (decode(ids[:at]), "stop", None)
    assert (stopped.text, stopped.stop_reason) == (ended.text, ids[at])
    assert one(llm, stop_token_ids=[ids[at]], include_stop_str_in_output=True).text == decode(ids[: at + 1])
    assert one(llm, end_id=ids[at], ignore_eos=True, max_tokens=20).token_ids == ids


def test_an_end_id_replaces_the_models_own(llm):
    only_eos = {"logit_bias": {EOS: 100}, "max_tokens": 3}
    assert [one(llm, end_id=end_id, **only_eos).length for end_id in (None, -1, 5)] == [1, 3, 3]


def test_no_max_tokens_goes_on_to_the_nearest_limit(llm, tiny_llama):
    assert one(llm, max_tokens=None, ignore_eos=True).length == 128 - len(LONG)
    with LLM(tiny_llama, backend="torch", kv_cache_config={"max_tokens": 64}) as small:
        output = one(small, "abcd", max_tokens=None, ignore_eos=True)
    assert (output.length, output.finish_reason) == (60, "length")


def test_a_top_k_of_minus_one_keeps_every_token(llm):
    assert one(llm, top_k=-1, seed=1).token_ids == one(llm, temperature=1, seed=1).token_ids


def test_a_truncated_prompt_keeps_its_end(llm, greedy):
    assert one(llm, LONG * 99, truncate_prompt_tokens=5, max_tokens=8).token_ids == greedy(LONG[-5:])


@pytest.mark.parametrize("options", [{"logprobs": True}, {"beam_width": 3}, {"best_of": 2, "temperature": 1}])
def test_the_cumulative_logprob_is_that_of_transformers(llm, reference, options):
    output = llm.generate("Hi", SamplingParams(max_tokens=5, seed=0, **options))
    ids = output.outputs[0].token_ids
    scores = reference(torch.tensor([output.prompt_token_ids + ids])).logits[0, 1:].log_softmax(1)
    expected = scores[range(len(ids)), ids].sum().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=1e-3)
    assert one(llm).cumulative_logprob is None


def test_best_of_returns_the_likeliest_samples(llm):
    sampling = {"temperature": 1, "seed": 4, "max_tokens": 6}
    samples = llm.generate("Hi", SamplingParams(n=5, logprobs=True, **sampling)).outputs
    ranked = sorted(samples, key=lambda sample: -sum(sample.logprobs))
    params = SamplingParams(n=2, best_of=5, **sampling)
    best = llm.generate("Hi", params).outputs
    assert [(each.index, each.token_ids) for each in best] == [(n, ranked[n].token_ids) for n in (0, 1)]
    assert [delta.text for delta in llm.stream("Hi", params)] == [each.text for each in best]
