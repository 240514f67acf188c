"""Biases, bans, penalties and the likeliest tokens, against the logits processors of `transformers`."""

import random

import numpy as np
import pytest
import torch
from transformers import (
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from llmctl import InputError, SamplingParams
from llmctl.runtime.executor.logits_processor import LogitsProcessor
from llmctl.runtime.scheduler import sample_plan
from llmctl.runtime.scheduler.sample_plan import rehearsal
from llmctl.runtime.scheduler.sampling import SETTINGS
from llmctl.runtime.scheduler.step import Step
from tests.runtime.helpers import NGRAM, drain, generate, random_prompts, start, tokens_of
from tests.tiny_models import EOS, reference_model, save_tiny_model

VOCAB, END = 24, 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """So few tokens that bans and penalties bite."""
    return save_tiny_model(tmp_path_factory.mktemp("small"), vocab_size=VOCAB, eos_token_id=END)


def random_params(rng):
    def tokens(count):
        return [rng.randrange(VOCAB) for _ in range(count)]

    options = {
        "logit_bias": {token: rng.uniform(-3, 3) for token in tokens(5)},
        "bad_token_ids": [tokens(rng.choice([2, 2, 2, 3])) for _ in range(150)] + tokens(2),
        "repetition_penalty": rng.uniform(0.7, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "frequency_penalty": rng.uniform(-0.2, 1),
        "min_tokens": rng.randrange(20),
        "prompt_logprobs": True,
    }
    chosen = {key: value for key, value in options.items() if rng.random() < 0.4}
    return SamplingParams(max_tokens=20, logprobs=True, top_logprobs=rng.choice([0, 1, 5]), **chosen)


def processed(logits, ids, num_prompt, params):
    ids, scores = torch.tensor([ids]), logits[None].clone()
    if params.logit_bias:
        scores = SequenceBiasLogitsProcessor({(token,): bias for token, bias in params.logit_bias.items()})(
            ids, scores
        )
    scores = RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores)
    uses = torch.bincount(ids[0, num_prompt:], minlength=VOCAB)
    scores = scores - params.presence_penalty * (uses > 0) - params.frequency_penalty * uses
    if params.bad_token_ids:
        runs = [run if isinstance(run, list) else [run] for run in params.bad_token_ids]
        scores = NoBadWordsLogitsProcessor(runs)(ids, scores)
    if ids.shape[1] - num_prompt < params.min_tokens:
        scores[0, END] = -torch.inf
    return scores[0].log_softmax(0)


def assert_top(top, logprobs, count):
    best = logprobs.topk(count)
    assert list(top) == best.indices.tolist()
    assert list(top.values()) == pytest.approx(best.values.tolist(), abs=1e-3)


TIGHT = {
    "kv_cache_config": {"max_tokens": 96},
    "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("runtime", [{}, TIGHT, NGRAM])
@torch.no_grad()
def test_any_mix_of_requests_gets_the_processed_logits_of_transformers(small, runtime, device, monkeypatch):
    monkeypatch.setattr(sample_plan, "ROWS_AT_ONCE", 3)
    build = {"max_batch_size": 5, "max_num_tokens": 48, "tokens_per_block": 16}
    executor = start(small, device=torch.device(device), dtype="float32", build=build, runtime=runtime)
    rng, model = random.Random(len(runtime)), reference_model(small)
    asked = [(prompt, random_params(rng)) for prompt in random_prompts(range(3, 43, 2), VOCAB)]
    requests = [executor.submit(*each) for each in asked]
    drain(executor)
    assert (executor.executor.scheduler.num_preemptions > 0) == (runtime is TIGHT)
    for (prompt, params), request in zip(asked, requests, strict=True):
        (output,), ids = request.outputs, prompt + request.outputs[0].token_ids
        logits = model(torch.tensor([ids])).logits[0]
        for place, at in enumerate(range(len(prompt), len(ids))):
            logprobs = processed(logits[at - 1], ids[:at], len(prompt), params)
            assert (ids[at], output.logprobs[place]) == (
                logprobs.argmax(),
                pytest.approx(logprobs.max().item(), abs=1e-3),
            )
            if params.top_logprobs:
                assert_top(output.top_logprobs[place], logprobs, params.top_logprobs)
        if params.prompt_logprobs:
            logprobs = logits[: len(prompt) - 1].log_softmax(1)
            assert request.prompt_logprobs == pytest.approx(
                logprobs[range(len(logprobs)), prompt[1:]].tolist(), abs=1e-3
            )
            for top, row in (
                zip(request.prompt_top_logprobs, logprobs, strict=True) if params.top_logprobs else ()
            ):
                assert_top(top, row, params.top_logprobs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_bias_keeps_the_differences_between_16_bit_logits(small, device):
    executor, prompts = (
        start(small, device=torch.device(device), dtype="bfloat16"),
        random_prompts([9], VOCAB),
    )
    plain, biased = (
        generate(executor, prompts, max_tokens=1, top_logprobs=VOCAB, logit_bias=bias)[0].outputs[0]
        for bias in (None, dict.fromkeys(range(VOCAB), 100))
    )
    assert biased.top_logprobs[0] == pytest.approx(plain.top_logprobs[0], abs=0.05)


def test_each_beam_records_the_likeliest_tokens_on_its_own_path(small):
    executor, (prompt,) = (
        start(small, build={"max_beam_width": 3}, dtype="float32"),
        random_prompts([5], VOCAB),
    )
    for output in generate(executor, [prompt], max_tokens=6, beam_width=3, n=3, top_logprobs=2)[0].outputs:
        logits = reference_model(small)(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, 4:].detach()
        for top, row in zip(output.top_logprobs, logits.log_softmax(1), strict=True):
            assert_top(top, row, 2)


def test_a_banned_word_is_banned_alone_and_after_a_space(tiny_llama):
    executor = start(tiny_llama, dtype="float32")
    encode = executor.tokenizer.encode
    options = {"max_tokens": 60, "temperature": 1, "seed": 0, "logit_bias": dict.fromkeys(encode("ab "), 100)}
    free, bound = (
        generate(executor, [encode("x")], **options, bad_words=words) for words in (None, ["ab", "bbb"])
    )
    assert "ab" in free[0].outputs[0].text
    assert "ab" not in bound[0].outputs[0].text
    assert "bbb" not in bound[0].outputs[0].text
    assert len(bound[0].outputs[0].text) == 60


@pytest.mark.parametrize("options", [{"logit_bias": {VOCAB: 1}}, {"bad_token_ids": [[1, -1]]}])
def test_a_token_outside_the_vocabulary_is_named(small, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} names the token id"):
        start(small).submit([1], SamplingParams(**options))


def test_the_tokenizers_own_end_token_stops_like_the_configs(tmp_path):
    executor = start(save_tiny_model(tmp_path, eos_token_id=5))

    def tokens(**options):
        return tokens_of(generate(executor, [[1]], max_tokens=4, logit_bias={EOS: 100, 7: 50}, **options))[0]

    assert tokens(ignore_eos=False) == [EOS]
    assert tokens(ignore_eos=False, min_tokens=2) == [7, 7, EOS]
    assert tokens(ignore_eos=True) == [EOS] * 4


@pytest.mark.parametrize(
    ("options", "words"), [({"min_p": 0.1}, "min_p has no effect"), ({"n": 2}, "the same")]
)
def test_a_setting_that_greedy_decoding_defeats_gets_one_warning(small, options, words, caplog):
    executor = start(small)
    generate(executor, [[1]], max_tokens=1, temperature=1, **options)
    assert words not in caplog.text
    generate(executor, [[1], [2]], max_tokens=1, **options)
    assert caplog.text.count(words) == 1


@pytest.mark.parametrize("batch", [1, 3 * VOCAB])
def test_a_rehearsal_fits_a_vocabulary_that_is_smaller_than_the_batch(batch):
    slots, processor = np.arange(batch), LogitsProcessor(batch, VOCAB, torch.device("cpu"))
    step = Step(np.zeros(0), np.zeros(batch, SETTINGS), slots, slots * 0, slots * 0 + 1, [0] * batch)
    logits, settings, draws = torch.eye(VOCAB)[slots % VOCAB], torch.zeros(batch, 8), torch.zeros(batch, 2)
    found, *_ = processor.sample(logits, settings.int(), rehearsal(step, VOCAB), draws.int())
    assert found[:, 0].tolist() == (slots % VOCAB).tolist()
