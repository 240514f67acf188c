"""No request's needs make the others wait for the host, and a token's time is when it was ready."""

import time

import pytest
import torch

from llmctl import SamplingParams
from tests.runtime.fake_runner import fake_executor
from tests.runtime.helpers import generate, start

NGRAM = {"speculative_config": {"decoding_type": "NGram", "adapt_draft_len": False}}


def overlapped_steps(executor, count):
    """For each further step, whether the first request's input was a token that the host had not read."""
    for _ in range(3 + count):
        executor.step()
    return [step.token_ids[0] < 0 for step in executor.executor.runner.steps[-count:]]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"min_tokens": 30},
        {"logit_bias": {3: 1}, "bad_token_ids": [[4, 5]]},
        {"top_logprobs": 3},
    ],
)
def test_edited_requests_overlap(options):
    executor = fake_executor({}, {})
    executor.submit([3], SamplingParams(max_tokens=40, ignore_eos=True, **options))
    assert all(overlapped_steps(executor, 20))


def test_beams_sit_out_steps_while_the_others_overlap():
    executor = fake_executor({"max_beam_width": 3}, {})
    plain = executor.submit([3], SamplingParams(max_tokens=40, ignore_eos=True))
    beams = executor.submit([4], SamplingParams(max_tokens=40, ignore_eos=True, beam_width=3))
    assert all(overlapped_steps(executor, 20))
    assert len(plain.outputs[0].token_ids) == 22
    assert [len(step.slots) for step in executor.executor.runner.steps[1:5]] == [1, 4, 1, 4]
    assert not beams.finished


def test_a_paused_drafter_overlaps_and_drafts_again_once_the_batch_is_small():
    executor = fake_executor({"max_batch_size": 300}, NGRAM)
    for number in range(300):
        executor.submit([3, 4] * 4, SamplingParams(max_tokens=30 if number else 90, ignore_eos=True))
    assert all(overlapped_steps(executor, 20))
    assert not any(step.drafts for step in executor.executor.runner.steps)
    assert all(overlapped_steps(executor, 15))
    assert any(step.drafts for step in executor.executor.runner.steps)


def test_a_tokens_time_is_the_end_of_its_own_step(tiny_llama, monkeypatch):
    """The clock counts forward passes."""
    executor, passes = start(tiny_llama, device=torch.device("cpu")), []
    backend = executor.executor.runner.backend
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda state: passes.append(1) or forward(state))
    monkeypatch.setattr(time, "perf_counter", lambda: len(passes))
    assert generate(executor, [[1, 2, 3, 4]], max_tokens=3)[0].outputs[0].token_times == [1, 2, 3]
