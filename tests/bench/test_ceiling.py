import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.bench.benchmark import run_benchmark
from llmctl.bench.ceiling import KNOWN_RATES, ModelCost, Precision, count_work
from llmctl.bench.ideal_schedule import RequestShape, ideal_steps
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.host.files import read_json
from tests.bench.helpers import start

SHAPE = read_json(SHIPPED / "llama-3.1-8b" / "config.json")
LLAMA = ModelConfig.from_dict(SHAPE)
LAYER, HEAD = 218_103_808, 128_256 * 4096
FP8 = Precision(Storage("modelopt", "fp8"), plain_bytes=2, kv_bytes=1)
H100, H200 = KNOWN_RATES.values()


def ceiling(model, isl, osl, count, rates=H100):
    work = count_work(ModelCost(model, FP8), [RequestShape(isl, osl)] * count, 2048, 8192)
    return work.output_tokens / work.seconds(rates)


@pytest.mark.parametrize(
    ("isl", "osl", "count", "rates", "expected"),
    [
        (128, 128, 1, H100, 381),
        (1000, 200, 8, H100, 2_470),
        (1000, 200, 32, H100, 6_220),
        (1000, 200, 128, H100, 10_040),
        (128, 128, 4096, H100, 37_100),
        (1000, 1000, 1024, H100, 18_100),
        (2048, 128, 512, H100, 4_160),
        (8192, 1024, 96, H100, 3_110),
        (32_000, 1, 1, H100, 1 / 0.69),
        (128, 128, 1, H200, 546),
        (128, 128, 4096, H200, 38_500),
    ],
)
def test_the_8b_ceilings_are_the_documented_ones(isl, osl, count, rates, expected):
    assert ceiling(LLAMA, isl, osl, count, rates) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("isl", "osl", "count", "expected"),
    [(128, 128, 1, 859), (1000, 200, 32, 3_190), (1000, 1000, 256, 14_800)],
)
def test_a_step_reads_only_the_experts_that_even_routing_touches(isl, osl, count, expected):
    model = ModelConfig.from_folder(SHIPPED / "qwen3-30b-a3b-fp8")
    assert ceiling(model, isl, osl, count) == pytest.approx(expected, rel=0.01)


def test_a_prompt_s_arithmetic_does_not_hide_the_decode_steps_reading():
    widths = {"hidden_size": 5120, "intermediate_size": 25600, "vocab_size": 151_936, "head_dim": 128}
    model = ModelConfig.from_dict({**SHAPE, **widths, "num_hidden_layers": 64, "num_attention_heads": 64})
    layers = 64 * 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600)  # The shape of Qwen3-32B.
    prefill = 32_000 * 2 * layers / 1294e12 + 32 * 64 * 4 * 8192 * 500_500 / 790e12
    decode = 199 * (layers + 2 * 151_936 * 5120 + 32 * 1100 * 64 * 2048) / 3.06e12
    assert ceiling(model, 1000, 200, 32) == pytest.approx(6400 / (prefill + decode), rel=0.002)


def test_int4_reads_half_a_byte_and_its_scales_and_multiplies_in_16_bits():
    work = count_work(
        ModelCost(LLAMA, Precision(Storage("awq", "int4_awq", 128), 2, 1)), [RequestShape(1, 1)], 1, 1
    ).totals()
    assert work["weight_bytes"] == 32 * LAYER * (1 / 2 + 2 / 128) + HEAD * 2
    assert (work["fp8_flops"], work["plain_flops"]) == (0, 2 * (32 * LAYER + HEAD))


def test_only_a_prompt_s_last_chunk_reads_the_head():
    work = count_work(ModelCost(LLAMA, FP8), [RequestShape(30, 1)], 1, 10).totals()
    assert (work["steps"], work["weight_bytes"]) == (3, 3 * 32 * LAYER + 2 * HEAD)


def test_accepted_drafts_save_reading_but_no_arithmetic():
    plain, drafted = (
        count_work(ModelCost(LLAMA, FP8), [RequestShape(8, 9, 0, n)], 1, 64).totals() for n in (0, 4)
    )
    assert (plain["steps"], drafted["steps"]) == (9, 5)
    assert (drafted["fp8_flops"], drafted["cache_bytes"]) == (plain["fp8_flops"], plain["cache_bytes"] / 2)


def test_windows_and_cached_prefixes_are_counted_as_a_loop_counts_them():
    windows = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    qwen = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "num_hidden_layers": 2}
    model = ModelConfig.from_dict({**SHAPE, **qwen, **windows})
    work = count_work(ModelCost(model, FP8), [RequestShape(8, 4, cached_tokens=3)], 1, 64).totals()
    reach = [position + 1 + min(position + 1, 5) for position in range(8 + 4 - 1)]
    assert work["attention_flops"] == 4 * 4096 * sum(reach[3:8])
    assert work["cache_bytes"] == 2 * 1024 * sum(reach[8:])
    assert work["fp8_flops"] == 2 * 2 * LAYER * len(reach[3:])


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12)), max_size=12),
    st.integers(1, 6),
    st.integers(6, 50),
)
def test_the_ideal_steps_are_those_of_a_loop_over_single_steps(lengths, batch, budget):
    left, expected = [list(each) for each in lengths], []
    while left:
        room, sampled = budget, 0
        for request in left[:batch]:  # Those that decode come first, since prompts are taken in order.
            chunk = min(request[0] or 1, room)
            room, request[0] = room - chunk, max(0, request[0] - chunk)
            if not request[0]:
                sampled, request[1] = sampled + 1, request[1] - 1
        expected.append((budget - room, sampled))
        left = [request for request in left if request[1]]
    found = ideal_steps([RequestShape(*each) for each in lengths], batch, budget)
    assert [(each.tokens, each.sampled_tokens) for each in found for _ in range(each.repeats)] == expected


def test_the_count_matches_what_the_executor_did(tiny_llama, monkeypatch):
    monkeypatch.setattr("llmctl.bench.benchmark._warm_up", lambda executor, workload: None)
    with closing(start(tiny_llama, build={"max_batch_size": 8, "max_num_tokens": 32})) as executor:
        report = run_benchmark(executor, BenchConfig(isl="uniform:5:40", osl="uniform:1:9"))
    model, work = executor.setup.checkpoint.config, report["ceiling"]["work"]
    head = 2 * model.vocab_size * model.hidden_size * report["output_tokens"]
    assert work["plain_flops"] == head + 2 * model.block_parameters * executor.stats.tokens
    assert work["steps"] == executor.stats.steps
    assert report["ceiling"]["rates"]["source"] == "measured"


def test_the_arithmetic_imports_no_torch():
    code = "import sys, llmctl.bench.ceiling; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
