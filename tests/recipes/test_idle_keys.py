import pytest

from llmctl import load_recipe

KV, TUNING = "kv_cache_config", "scheduler_config.dynamic_batch_config"
NO_REUSE, HOST = f"{KV}.enable_block_reuse=false", f"{KV}.host_cache_size=9"


def idle(*settings, on_gpu=True):
    recipe = load_recipe(values={"model": "a/b"}, overrides=[f"runtime.{each}" for each in settings])
    return recipe.runtime.idle_keys(on_gpu)


@pytest.mark.parametrize(
    ("setting", "heeded_with", "idle_with"),
    [
        (f"{KV}.enable_partial_reuse=false", [], [NO_REUSE]),
        (f"{KV}.copy_on_partial_reuse=false", [], [NO_REUSE]),
        (f"{KV}.copy_on_partial_reuse=false", [], [f"{KV}.enable_partial_reuse=false"]),
        (f"{KV}.event_buffer_max_size=9", [], [NO_REUSE]),
        (f"{KV}.onboard_blocks=false", [HOST], []),
        (f"{KV}.secondary_offload_min_priority=1", [HOST], []),
        (f"{KV}.secondary_offload_min_priority=1", [HOST], [HOST, NO_REUSE]),
        (f"{KV}.sink_token_length=4", [f"{KV}.max_attention_window=[8]"], []),
        ("cuda_graph_padding_enabled=false", [], ["use_cuda_graph=false"]),
        ("cuda_graph_batch_sizes=[1]", [], ["use_cuda_graph=false"]),
        (f"{TUNING}.dynamic_batch_moving_average_window=9", [f"{TUNING}.enable_batch_size_tuning=true"], []),
        (f"{TUNING}.enable_max_num_tokens_tuning=true", [], ["enable_chunked_prefill=false"]),
    ],
)
def test_a_key_is_idle_only_where_others_make_it_so(setting, heeded_with, idle_with):
    key = setting.partition("=")[0]
    assert key not in idle(setting, *heeded_with)
    assert key in idle(setting, *idle_with)


def test_no_default_is_idle_and_graphs_need_a_gpu():
    assert idle() == idle(on_gpu=False) == {}
    assert idle("cuda_graph_max_batch_size=8", on_gpu=False) == {
        "cuda_graph_max_batch_size": "there is no GPU"
    }
