"""Scheduling and block accounting, against a runner with no model."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.request import SamplingParams
from tests.runtime.fake_runner import VOCAB, fake_executor, next_token
from tests.runtime.helpers import drain, generate


def expected_tokens(prompt, params, max_seq_len):
    tokens = list(prompt)
    while len(tokens) < min(len(prompt) + params.max_tokens, max_seq_len):
        tokens.append(next_token(tokens))
        if tokens[-1] in (0, 1) and not params.ignore_eos:
            return tokens[len(prompt) :], "stop"
    return tokens[len(prompt) :], "length"


class Traffic(RuleBasedStateMachine):
    """Arrivals, cancels and stops on a tiny cache."""

    @initialize(
        batch=st.integers(1, 5),
        budget=st.integers(1, 24),
        cache=st.integers(8, 70),
        switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    )
    def start(self, batch, budget, cache, switches):
        chunked, no_overlap, reuse = switches
        runtime = {
            "enable_chunked_prefill": chunked,
            "disable_overlap_scheduler": no_overlap,
            "kv_cache_config": {"max_tokens": cache, "enable_block_reuse": reuse},
        }
        self.executor = fake_executor(
            {"max_batch_size": batch, "max_num_tokens": budget, "max_seq_len": 30}, runtime
        )
        self.requests, self.history = [], [[2] * 20, list(range(VOCAB))]

    @rule(
        data=st.data(),
        shared=st.integers(0, 25),
        tail=st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=6),
    )
    def submit(self, data, shared, tail):
        prompt = data.draw(st.sampled_from(self.history))[:shared] + tail
        counts = {"max_tokens": st.integers(1, 14), "n": st.integers(1, 2), "ignore_eos": st.booleans()}
        params = data.draw(st.builds(SamplingParams, **counts))
        try:
            self.requests.append((self.executor.submit(prompt, params), params))
        except InputError:
            return
        self.history.append(prompt + expected_tokens(prompt, params, 30)[0])

    @rule(times=st.integers(1, 6))
    def step(self, times):
        for _ in range(times):
            self.executor.step()

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def cancel(self, data):
        self.executor.cancel(data.draw(st.sampled_from(self.requests))[0])

    @rule()
    def forget(self):
        self.executor.reset_prefix_cache()

    @invariant()
    def blocks_are_accounted_for(self):
        scheduler = self.executor.scheduler
        pool, held = (
            scheduler.blocks.pool,
            Counter(b for sequence in scheduler.running for b in sequence.blocks),
        )
        assert held == {block: count for block, count in enumerate(pool.holders) if count}
        assert 0 not in held
        assert pool.num_free == pool.capacity - len(held) >= scheduler.blocks.num_promised >= 0

    def teardown(self):
        if not hasattr(self, "executor"):
            return
        self.step(1)
        for _ in range(5000):
            if self.executor.has_work:
                self.executor.step()
        blocks = self.executor.scheduler.blocks
        assert not self.executor.has_work
        assert (blocks.pool.num_free, blocks.num_promised) == (blocks.pool.capacity, 0)
        for request, params in self.requests:
            tokens, reason = expected_tokens(request.prompt_token_ids, params, 30)
            for output in request.outputs:
                if output.finish_reason == "cancelled":
                    assert output.token_ids == tokens[: len(output.token_ids)]
                else:
                    assert (output.token_ids, output.finish_reason) == (tokens, reason)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=30)


@pytest.mark.parametrize(("reuse", "cached"), [(True, [0, 12, 8]), (False, [0, 0, 0])])
def test_a_hit_stops_short_of_the_prompts_last_token(reuse, cached):
    executor = fake_executor({}, {"kv_cache_config": {"enable_block_reuse": reuse}})
    requests = generate(executor, [[5] * 16, [5] * 16, [5] * 9 + [6] * 9], max_tokens=2)
    assert [request.cached_tokens for request in requests] == cached
    assert executor.stats.tokens == 16 + 16 + 18 + 3 - sum(cached)


def test_the_least_recently_used_prefix_is_evicted_first():
    executor = fake_executor({}, {"kv_cache_config": {"max_tokens": 20}})
    hits = [generate(executor, [[token] * 9], max_tokens=1)[0].cached_tokens for token in (2, 3, 2, 4, 2, 3)]
    assert hits == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize(("overlap", "lengths"), [(True, [0, 1, 2, 3]), (False, [1, 2, 3])])
def test_overlap_reads_each_step_one_turn_later(overlap, lengths):
    executor = fake_executor({}, {"disable_overlap_scheduler": not overlap})
    request, seen = executor.submit([3], SamplingParams(max_tokens=3, ignore_eos=True)), []
    while executor.has_work:
        executor.step()
        seen.append(len(request.outputs[0].token_ids))
    assert seen == lengths
    assert executor.stats.steps == 3


def test_a_new_request_joins_those_in_flight():
    executor = fake_executor({}, {})
    long = executor.submit([3], SamplingParams(max_tokens=50, ignore_eos=True))
    executor.step()
    short = executor.submit([4, 5], SamplingParams(max_tokens=2, ignore_eos=True))
    while not short.finished:
        executor.step()
    assert len(long.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([3, 16], "token id 16 is outside"),
        ([-1], "token id -1 is outside"),
        ([2**40], "must be integers"),
        ([1.5], "must be integers"),
        ([3] * 64, "no room for output within max_seq_len 64"),
        ([3] * 25, "more than max_num_tokens 24"),
        ([3] * 24, "may reach 34 tokens, but the cache holds 32"),
    ],
)
def test_a_bad_request_fails_alone(prompt, message):
    runtime = {"enable_chunked_prefill": False, "kv_cache_config": {"max_tokens": 32}}
    executor = fake_executor({"max_seq_len": 64, "max_num_tokens": 24}, runtime)
    params = SamplingParams(max_tokens=10, ignore_eos=True)
    good = executor.submit([3], params)
    with pytest.raises(InputError, match=message):
        executor.submit(prompt, params)
    drain(executor)
    assert good.outputs[0].token_ids == expected_tokens([3], params, 64)[0]


def test_closing_cancels_every_request():
    executor = fake_executor({"max_batch_size": 1}, {})
    requests = [executor.submit([3], SamplingParams(ignore_eos=True)) for _ in range(2)]
    executor.step()
    executor.close()
    assert [request.outputs[0].finish_reason for request in requests] == ["cancelled"] * 2
    with pytest.raises(LlmctlError, match="shut down"):
        executor.submit([3], SamplingParams())


@pytest.mark.parametrize(
    ("runtime", "tokens"),
    [
        ({}, 8 * 100),
        ({"max_batch_size": 2, "max_seq_len": 10}, 2 * 12),
        ({"kv_cache_config": {"max_tokens": 40}}, 40),
        ({"kv_cache_config": {"max_tokens": 400, "free_gpu_memory_fraction": 2**-28}}, 60),
        ({"kv_cache_config": {"free_gpu_memory_fraction": 2**-28, "dtype": "fp8"}}, 252),
    ],
)
def test_the_cache_is_the_smallest_of_its_bounds(runtime, tokens):
    assert (
        fake_executor({"max_batch_size": 8, "max_seq_len": 100}, runtime).memory_plan.cache_tokens == tokens
    )


def test_a_runtime_limit_above_the_engines_is_refused():
    with pytest.raises(InputError, match="max_batch_size is 9, but the engine is built for at most 8"):
        fake_executor({"max_batch_size": 8}, {"max_batch_size": 9})


@pytest.mark.parametrize(
    ("options", "limit", "sizes"),
    [
        ({"cuda_graph_max_batch_size": 20}, 256, [1, 2, 4, 8, 16, 20]),
        ({}, 300, [1, 2, 4, *range(8, 129, 8), 192, 256, 300]),
        ({"cuda_graph_padding_enabled": False}, 5, [1, 2, 3, 4, 5]),
        ({"cuda_graph_batch_sizes": [7, 3, 99]}, 50, [3, 7, 50]),
        ({"cuda_graph_batch_sizes": [1, 2, 4, 8], "cuda_graph_max_batch_size": 8}, 50, [1, 2, 4, 8]),
        ({"use_cuda_graph": False}, 50, []),
    ],
)
def test_graph_batch_sizes(options, limit, sizes):
    assert RuntimeConfig.from_dict(options).graph_batch_sizes(limit) == sizes


def test_graph_sizes_and_their_maximum_must_agree():
    with pytest.raises(ValueError, match="give only one"):
        RuntimeConfig.from_dict({"cuda_graph_batch_sizes": [1, 3], "cuda_graph_max_batch_size": 3})
