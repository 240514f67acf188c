"""Scheduling and block accounting, against a runner with no model."""

import pytest

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.runtime_options import KvCacheConfig, RuntimeConfig
from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.scheduler.cache_groups import group_layers
from llmctl.runtime.scheduler.params import SamplingParams
from tests.runtime.fake_runner import STATE, fake_executor
from tests.runtime.helpers import drain, generate, tokens_of


def blocks_in_use(executor):
    return [pool.capacity - pool.num_free for pool in executor.executor.scheduler.cache.pools]


def steps_of(executor):
    return [step.counts.tolist() for step in executor.executor.runner.steps]


@pytest.mark.parametrize(("reuse", "cached"), [(True, [0, 12, 8]), (False, [0, 0, 0])])
def test_a_hit_stops_short_of_the_prompts_last_token(reuse, cached):
    executor = fake_executor({}, {"kv_cache_config": {"enable_block_reuse": reuse}})
    requests = generate(executor, [[5] * 16, [5] * 16, [5] * 9 + [6] * 9], max_tokens=2)
    assert [request.cached_tokens for request in requests] == cached
    assert executor.stats.tokens == 16 + 16 + 18 + 3 - sum(cached)


def test_the_least_recently_used_prefix_is_evicted_first():
    executor = fake_executor({}, {"kv_cache_config": {"max_tokens": 20, "enable_partial_reuse": False}})
    hits = [generate(executor, [[token] * 9], max_tokens=1)[0].cached_tokens for token in (2, 3, 2, 4, 2, 3)]
    assert hits == [0, 0, 8, 0, 8, 0]


def hits_of(executor, prompts, **params):
    return [generate(executor, [prompt], max_tokens=1, **params)[0].cached_tokens for prompt in prompts]


@pytest.mark.parametrize(
    ("options", "hits"),
    [
        ({}, [0, 6, 9]),
        ({"copy_on_partial_reuse": False}, [0, 6, 6]),
        ({"enable_partial_reuse": False}, [0, 4, 8]),
    ],
)
def test_partial_reuse_copies_or_takes_over_a_block(options, hits):
    first = list(range(2, 12))
    assert (
        hits_of(fake_executor({}, {"kv_cache_config": options}), [first, first[:6] + [2] * 4, first]) == hits
    )


BLOCK_BYTES = 4 * 2 * 2 * 8 * 4


@pytest.mark.parametrize(
    ("options", "priority", "hit"),
    [
        ({}, 35, 0),
        ({"host_cache_size": 9 * BLOCK_BYTES}, 35, 8),
        ({"host_cache_size": 9 * BLOCK_BYTES}, 29, 0),
        ({"host_cache_size": 9 * BLOCK_BYTES, "secondary_offload_min_priority": 40}, 35, 0),
        ({"host_cache_size": 9 * BLOCK_BYTES, "onboard_blocks": False}, 35, 0),
    ],
)
def test_evicted_blocks_come_back_from_the_host(options, priority, hit):
    executor = fake_executor({}, {"kv_cache_config": {"max_tokens": 12, **options}})
    assert hits_of(executor, [[2] * 9, [3] * 9, [2] * 9], cache_priority=priority) == [0, 0, hit]


def test_a_prefix_of_higher_priority_outlives_newer_ones():
    executor = fake_executor({}, {"kv_cache_config": {"max_tokens": 20, "enable_partial_reuse": False}})
    hits_of(executor, [[2] * 9], cache_priority=80)
    assert hits_of(executor, [[3] * 9, [4] * 9, [3] * 9, [2] * 9]) == [0, 0, 0, 8]


def test_events_say_what_was_stored_and_removed():
    options = {"max_tokens": 12, "enable_partial_reuse": False, "event_buffer_max_size": 3}
    executor = fake_executor({}, {"kv_cache_config": options})
    hits_of(executor, [list(range(2, 11))])
    first, second = executor.take_cache_events()
    assert (first["type"], first["token_ids"], first["parent_hash"]) == ("stored", [2, 3, 4, 5], None)
    assert (second["token_ids"], second["parent_hash"]) == ([6, 7, 8, 9], first["block_hash"])
    hits_of(executor, [[3] * 9])
    events = executor.take_cache_events()
    assert [(event["event_id"], event["type"]) for event in events] == [
        (3, "removed"),
        (4, "stored"),
        (5, "stored"),
    ]
    assert events[0]["block_hash"] == first["block_hash"]


def test_blocks_behind_a_window_are_freed():
    options = {"max_attention_window": [8, 2048], "sink_token_length": 2}
    executor = fake_executor({}, {"kv_cache_config": options})
    executor.submit([3] * 30, SamplingParams(max_tokens=200, ignore_eos=True))
    for _ in range(100):
        executor.step()
    assert blocks_in_use(executor) == [1 + 3, 33]


def test_a_window_lets_a_sequence_outgrow_the_cache():
    executor = fake_executor(
        {"max_num_tokens": 4}, {"kv_cache_config": {"max_attention_window": [8], "max_tokens": 24}}
    )
    assert len(tokens_of(generate(executor, [[3] * 50], max_tokens=100))[0]) == 100


@pytest.mark.parametrize(
    ("reaches", "split"), [([0] * 5, [[0, 2, 4], [1, 3]]), ([0, None, 0, None, 0], [[0, 4], [2]])]
)
def test_windows_repeat_over_attention_layers_only(reaches, split):
    specs = [STATE if reach is None else PagedKV(1, 1, 8, reach) for reach in reaches]
    groups = group_layers(specs, KvCacheConfig(max_attention_window=[128, 256]), 2048)
    groups.pop(STATE, None)
    assert groups == {PagedKV(1, 1, 8, 128): split[0], PagedKV(1, 1, 8, 256): split[1]}


def test_the_memory_plan_gives_each_windows_size_a_token():
    shape = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 5}
    runtime = {"kv_cache_config": {"max_attention_window": [128, 256]}}
    plan = fake_executor({"max_batch_size": 1}, runtime, shape=shape).memory_plan
    assert [group.block_bytes / 4 for group in plan.groups] == [3 * 2 * 512 * 4, 2 * 2 * 512 * 4]
    assert "12.00 KiB a token for 3 layers with a window of 128" in str(plan)


@pytest.mark.parametrize(
    ("policy", "peak", "preempts"), [("GUARANTEED_NO_EVICT", 2, False), ("MAX_UTILIZATION", 4, True)]
)
def test_max_utilization_admits_more_and_preempts(policy, peak, preempts):
    runtime = {
        "kv_cache_config": {"max_tokens": 40},
        "scheduler_config": {"capacity_scheduler_policy": policy},
    }
    executor = fake_executor({}, runtime)
    generate(executor, [[token] * 3 for token in range(4)], max_tokens=17)
    assert (max(map(len, steps_of(executor))), executor.executor.scheduler.num_preemptions > 0) == (
        peak,
        preempts,
    )


def test_a_static_batch_ends_before_the_next_begins():
    executor = fake_executor(
        {"max_batch_size": 2}, {"scheduler_config": {"capacity_scheduler_policy": "STATIC_BATCH"}}
    )
    for token, length in enumerate([1, 4, 1]):
        executor.submit([token] * 2, SamplingParams(max_tokens=length, ignore_eos=True))
    drain(executor)
    assert steps_of(executor) == [[2, 2], [1], [1], [1], [2]]


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        ("FIRST_COME_FIRST_SERVED", [[12], [8, 4], [12], [4, 2]]),
        ("EQUAL_PROGRESS", [[2, 5, 5], [6, 6], [6, 6], [3, 3]]),
    ],
)
def test_chunking_policies(policy, steps):
    executor = fake_executor(
        {"max_num_tokens": 12}, {"scheduler_config": {"context_chunking_policy": policy}}
    )
    generate(executor, [[2] * 20, [3] * 20, [4] * 2], max_tokens=1)
    assert steps_of(executor) == steps


@pytest.mark.parametrize(("tuned", "peak"), [(False, 140), (True, 128)])
def test_batch_size_tuning_keeps_to_whole_tiles(tuned, peak):
    options = {"dynamic_batch_config": {"enable_batch_size_tuning": tuned}}
    executor = fake_executor({}, {"kv_cache_config": {"max_tokens": 140 * 4}, "scheduler_config": options})
    generate(executor, [[2, 3]] * 200, max_tokens=2)
    assert max(map(len, steps_of(executor))) == peak


@pytest.mark.parametrize(("window", "first_step"), [(1, 16), (2, 32), (10, 64)])
def test_token_tuning_follows_the_recent_requests(window, first_step):
    options = {"enable_max_num_tokens_tuning": True, "dynamic_batch_moving_average_window": window}
    executor = fake_executor(
        {"max_num_tokens": 64, "max_batch_size": 4}, {"scheduler_config": {"dynamic_batch_config": options}}
    )
    for inputs, outputs in [(200, 1), (40, 1), (5, 30)]:
        executor.submit([3] * inputs, SamplingParams(max_tokens=outputs))
    executor.step()
    assert steps_of(executor) == [[first_step]]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("params", [{"n": 4}, {"beam_width": 4}])
def test_samples_and_beams_share_their_prompts_blocks(params, reuse):
    executor = fake_executor({"max_beam_width": 4}, {"kv_cache_config": {"enable_block_reuse": reuse}})
    executor.submit([3] * 41, SamplingParams(max_tokens=9, ignore_eos=True, **params))
    for _ in range(3):
        executor.step()
    assert len(steps_of(executor)[-1]) == 4
    assert blocks_in_use(executor)[0] <= 10 + 4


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
        ([3] * 24, "may reach 34 tokens, but the KV cache holds 32"),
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
    assert tokens_of([good]) == tokens_of(generate(fake_executor({}, {}), [[3]], max_tokens=10))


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
        ({"kv_cache_config": {"max_tokens": 400, "free_gpu_memory_fraction": 2**-27}}, 60),
        ({"kv_cache_config": {"free_gpu_memory_fraction": 2**-27, "dtype": "fp8"}}, 252),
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
        ({}, 4096, [1, 2, 4, *range(8, 129, 8), *range(192, 1025, 64)]),
        ({"cuda_graph_padding_enabled": False}, 5, [1, 2, 3, 4, 5]),
        ({"cuda_graph_batch_sizes": [7, 3, 99]}, 50, [3, 7, 50]),
        ({"cuda_graph_batch_sizes": [1, 2, 4, 8], "cuda_graph_max_batch_size": 8}, 50, [1, 2, 4, 8]),
        ({"use_cuda_graph": False}, 50, []),
    ],
)
def test_graph_batch_sizes(options, limit, sizes):
    assert RuntimeConfig.from_dict(options).graph_batch_sizes(limit) == sizes


def test_plans_get_larger_graphs_unless_the_recipe_sets_a_limit():
    plain, limited = (RuntimeConfig.from_dict({"cuda_graph_max_batch_size": size}) for size in (None, 16))
    assert plain.graph_batch_sizes(4096, "tensorrt")[-9:] == [*range(1024, 2049, 128)]
    assert limited.graph_batch_sizes(4096, "tensorrt") == [1, 2, 4, 8, 16]


def test_graph_sizes_and_their_maximum_must_agree():
    with pytest.raises(ValueError, match="give only one"):
        RuntimeConfig.from_dict({"cuda_graph_batch_sizes": [1, 3], "cuda_graph_max_batch_size": 4})
