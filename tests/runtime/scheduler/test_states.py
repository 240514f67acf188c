"""Slots and snapshots of recurrent states, against a runner with no model."""

import pytest

from llmctl import InputError, SamplingParams
from tests.runtime.fake_runner import fake_executor
from tests.runtime.helpers import generate

STATE_BYTES = 256


def hits_of(executor, prompts, **params):
    return [
        generate(executor, [prompt], **{"max_tokens": 1, **params})[0].cached_tokens for prompt in prompts
    ]


def test_a_hit_rounds_down_to_a_snapshot_and_a_branch_point_gets_one():
    shared = [2] * 9
    prompts = [shared + [3] * 9, shared + [3] * 8 + [4], shared + [5] * 9, shared + [6] * 9]
    assert hits_of(fake_executor({}, {}, recurrent=[0]), prompts) == [0, 16, 0, 8]


def test_without_reuse_a_prompt_is_not_split_for_a_snapshot():
    executor = fake_executor({}, {"kv_cache_config": {"enable_block_reuse": False}}, recurrent=[0])
    assert hits_of(executor, [[2] * 18] * 2) == [0, 0]
    assert executor.stats.steps == 2


def test_a_long_output_keeps_one_snapshot():
    executor = fake_executor({}, {}, recurrent=[0])
    hits_of(executor, [[2] * 6], max_tokens=50)
    assert len(executor.executor.scheduler.cache.pools[0].index.entries) == 2


def test_the_states_that_fit_cap_the_batch():
    runtime = {"kv_cache_config": {"free_gpu_memory_fraction": 1}}
    executor = fake_executor({"max_beam_width": 4}, runtime, recurrent=[0, 1], free=4 * 2 * STATE_BYTES)
    assert "4 recurrent states at 0.50 KiB a sequence for 2 layers" in str(executor.memory_plan)
    generate(executor, [[token] for token in range(9)], max_tokens=9)
    assert max(len(step.slots) for step in executor.executor.runner.steps) == 3
    with pytest.raises(InputError, match="holds the recurrent states of 3 sequences"):
        executor.submit([2], SamplingParams(beam_width=4))


def test_states_and_attention_each_get_half_of_a_tight_memory():
    executor = fake_executor(
        {}, {"kv_cache_config": {"free_gpu_memory_fraction": 1}}, recurrent=[0], free=2**15
    )
    assert [group.num_blocks * group.block_bytes for group in executor.memory_plan.groups] == [2**14, 2**14]
