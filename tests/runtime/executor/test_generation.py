"""Sampling, stopping and padding, on a tiny model."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.device import require_fp8
from llmctl.runtime.executor.batch import Shape
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.executor.sampler import sample_reference
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import sampling_settings
from tests.runtime.helpers import drain, generate, random_prompts, start, tokens_of

CPU = torch.device("cpu")
PROMPTS = random_prompts([5, 40, 1, 17])


@pytest.fixture(scope="module")
def executor(tiny_llama):
    return start(tiny_llama, device=CPU, build={"max_batch_size": 8})


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0.6}, [TemperatureLogitsWarper(0.6)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"temperature": 1, "min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "top_k": 9, "top_p": 0.8},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(9), TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_draws_follow_the_distribution_of_transformers(options, warpers):
    draws, logits = 4000, torch.randn(1, 24, generator=torch.Generator().manual_seed(1)) * 0.7
    settings = sampling_settings([SamplingParams(**options)] * draws, 24, "cpu")
    counts = np.bincount(sample_reference(logits.expand(draws, -1), settings)[:, 0], minlength=24)
    for warper in warpers:
        logits = warper(None, logits)
    expected = logits[0].double().softmax(0).numpy()
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[expected > 0], expected[expected > 0] * draws).pvalue > 1e-3


def test_a_seeded_request_ignores_its_neighbours(executor):
    params = {"max_tokens": 12, "temperature": 1.5, "top_p": 0.95}
    together = tokens_of(generate(executor, PROMPTS, seed=7, **params))
    assert together == [tokens_of(generate(executor, [prompt], seed=7, **params))[0] for prompt in PROMPTS]
    assert together != tokens_of(generate(executor, PROMPTS, seed=8, **params))
    assert tokens_of(generate(executor, PROMPTS, **params)) != tokens_of(
        generate(executor, PROMPTS, **params)
    )


def test_each_request_keeps_its_own_settings(executor):
    greedy = tokens_of(generate(executor, PROMPTS[:1], max_tokens=8))[0]
    options = [{"temperature": 3}, {}, {"temperature": 3, "top_k": 1}, {"temperature": 1e-20}]
    requests = [
        executor.submit(PROMPTS[0], SamplingParams(max_tokens=8, ignore_eos=True, seed=0, **o))
        for o in options
    ]
    drain(executor)
    assert [tokens == greedy for tokens in tokens_of(requests)] == [False, True, True, True]


def test_n_samples_differ_and_compute_their_prompt_once(executor):
    before = executor.stats.tokens
    (request,) = generate(executor, random_prompts([129], seed=9), max_tokens=4, temperature=2, seed=0, n=3)
    assert len({tuple(output.token_ids) for output in request.outputs}) == 3
    assert executor.stats.tokens - before == 128 + 3 * 4


def test_every_eos_id_of_the_generation_config_stops(executor, tiny_llama, tmp_path):
    free = tokens_of(generate(executor, PROMPTS[:2], max_tokens=10))
    ends = [free[0][3], free[1][5]]
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    expected = [tokens[: 1 + min(i for i, token in enumerate(tokens) if token in ends)] for tokens in free]
    stopped = generate(start(folder, device=CPU), PROMPTS[:2], max_tokens=10, ignore_eos=False)
    assert tokens_of(stopped) == expected == tokens_of(generate(executor, PROMPTS[:2], stop_token_ids=ends))
    assert {request.outputs[0].finish_reason for request in stopped} == {"stop"}


def test_a_stop_string_is_found_across_tokens(executor):
    text = generate(executor, PROMPTS[1:2], max_tokens=80)[0].outputs[0].text
    stop = next(text[at : at + 3] for at in range(8, len(text)) if text[at : at + 3].isascii())
    (output,) = generate(executor, PROMPTS[1:2], max_tokens=80, stop=stop)[0].outputs
    assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("speculation", [None, {"decoding_type": "Lookahead"}])
def test_padding_rows_change_nothing(speculation, executor, tiny_llama, monkeypatch):
    """Prompts are split over steps, so that decodes and scored rows share padded steps with them."""
    params, used = {"max_tokens": 9, "prompt_logprobs": True}, set()
    expected = generate(executor, PROMPTS, **params)
    build = {"max_batch_size": 8, "max_num_tokens": 64}
    padded = start(tiny_llama, device=CPU, build=build, runtime={"speculative_config": speculation})
    runner, forward = padded.executor.runner, Runner._run_model
    runner.pad_to(shapes := [Shape(8, 8, 8), Shape(64, 70, 0, 8), Shape(64, 70, 0, 8, trees=True)])
    monkeypatch.setattr(Runner, "_run_model", lambda self, shape: used.add(shape) or forward(self, shape))
    got = generate(padded, PROMPTS, **params)
    assert tokens_of(got) == tokens_of(expected)
    for one, other in zip(got, expected, strict=True):
        assert one.prompt_logprobs == pytest.approx(other.prompt_logprobs, abs=1e-4)
    assert len(used) >= 2
    assert used <= set(shapes)


def test_torch_compile_agrees_with_eager(executor, tiny_llama):
    compiled = start(tiny_llama, device=CPU, runtime={"torch_compile": True})
    with torch.profiler.profile() as profile:
        tokens = tokens_of(generate(compiled, PROMPTS, max_tokens=9))
    assert tokens == tokens_of(generate(executor, PROMPTS, max_tokens=9))
    assert any("Torch-Compiled Region" in event.name for event in profile.events())


def test_an_fp8_cache_rounds_a_little(executor, tiny_llama):
    rounding = start(tiny_llama, device=CPU, runtime={"kv_cache_config": {"dtype": "fp8"}})
    assert rounding.cache_dtype == FP8
    exact, rounded = (
        np.array(generate(each, PROMPTS[1:2], max_tokens=1, prompt_logprobs=True)[0].prompt_logprobs)
        for each in (executor, rounding)
    )
    assert 1e-3 < np.abs(exact - rounded).mean() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"best_of": 1, "n": 2},
        {"end_id": -2},
        {"n": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": "x"},
        {"min_tokens": 33},
        {"repetition_penalty": 0},
        {"cache_priority": 101},
        {"length_penalty": 2},
        {"beam_width": 2, "n": 3},
        {"beam_width": 2, "top_k": 5},
        {"stop": [""]},
        {"stop": 5},
        {"stop_token_ids": ["a"]},
        {"stop_token_ids": 3},
    ],
)
def test_bad_sampling_params_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SamplingParams(**options)


def test_fp8_on_an_older_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(InputError, match=r"8\.9, and the A100 has 8\.0"):
        require_fp8(torch.device("cuda"))
