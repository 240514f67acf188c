from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from llmctl.bench.benchmark import run_benchmark
from llmctl.bench.ceiling import KNOWN_RATES, Formats, count_work
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.config import ModelConfig
from tests.bench.helpers import start

LLAMA = ModelConfig.from_folder(SHIPPED / "llama-3.1-8b")
FP8 = Formats(fp8_weights=True, plain_bytes=2, cache_bytes=1)


@pytest.mark.parametrize(
    ("isl", "osl", "batch", "ceilings"),
    [
        (128, 128, 2048, (37_100, 38_500)),
        (1000, 1000, 2048, (18_100, 21_800)),
        (2048, 128, 2048, (4_160, 4_370)),
        (2048, 2048, 2048, (11_200, 14_300)),
        (128, 128, 1, (381, 546)),
    ],
)
def test_the_8b_ceilings_are_the_documented_ones(isl, osl, batch, ceilings):
    work = count_work(LLAMA, FP8, np.array([(0, isl, osl)] * batch), steps=osl)
    found = [work.output_tokens / work.seconds(rates) for rates in KNOWN_RATES.values()]
    assert found == pytest.approx(ceilings, rel=0.005)


def test_int4_reads_half_a_byte_and_its_scales_and_multiplies_in_16_bits():
    work = count_work(LLAMA, Formats(False, 2, 1, int4_group=128), np.array([(0, 1, 1)]), steps=1)
    layers, head = 32 * 218_103_808, 128_256 * 4096
    assert work.weight_bytes == layers / 2 + layers / 128 * 2 + head * 2
    assert (work.fp8_flops, work.plain_flops) == (0, 2 * (layers + head))


def test_windows_and_cached_prefixes_are_counted_as_a_loop_counts_them():
    model = replace(LLAMA, num_layers=2, windows=(None, 5))
    work = count_work(model, FP8, np.array([(3, 8, 4)]), steps=4)
    reach = [position + 1 + min(position + 1, 5) for position in range(8 + 4 - 1)]
    assert work.attention_flops == 4 * 4096 * sum(reach[3:8])
    assert work.cache_bytes == 2 * 1024 * sum(reach[8:])
    assert work.fp8_flops == 2 * 2 * model.layer_parameters * len(reach[3:])


def test_the_count_matches_what_the_executor_did(tiny_llama, monkeypatch):
    monkeypatch.setattr("llmctl.bench.benchmark._warm_up", lambda executor, workload: None)
    with closing(start(tiny_llama)) as executor:
        report = run_benchmark(executor, BenchConfig(isl="uniform:5:40", osl="uniform:1:9"))
    model, work = executor.setup.checkpoint.config, report["ceiling"]["work"]
    pairs = work["attention_flops"] / (4 * 64) + work["cache_bytes"] / (2 * 32 * 4)
    assert pairs == model.num_layers * executor.stats.attended_pairs
    head = 2 * model.vocab_size * model.hidden_size * executor.stats.sampled_rows
    assert work["plain_flops"] == head + 2 * model.num_layers * model.layer_parameters * executor.stats.tokens
    assert report["ceiling"]["rates"]["source"] == "measured"
