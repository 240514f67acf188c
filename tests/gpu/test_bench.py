import gzip
import json
from contextlib import closing

import pytest
import torch

from llmctl.bench import accuracy
from llmctl.bench.baseline import measure_transformers
from llmctl.bench.benchmark import run_benchmark, workload_for
from llmctl.bench.ceiling import KNOWN_RATES
from llmctl.bench.rates import measure_rates
from llmctl.recipes.bench_options import BenchConfig
from tests.bench.helpers import random_fp8_model, start
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
GPU = torch.device("cuda")


def test_profile_and_baseline_on_random_fp8_weights(tmp_path):
    folder = random_fp8_model(save_tiny_model(tmp_path / "plain", **SHAPE), tmp_path / "fp8")
    with closing(start(folder, GPU, build={"max_batch_size": 16, "max_num_tokens": 256})) as executor:
        workload = workload_for(executor, BenchConfig(isl=64, osl=48, num_requests=32, top_p=0.9))
        report = run_benchmark(executor, workload, trace=tmp_path / "trace.json.gz")
    profile = report["profile"]
    print(json.dumps(profile, indent=1))
    assert report["output_tokens"] == 32 * 48
    assert 0 < report["ceiling"]["share"] < 1
    for kind in ("prefill", "decode"):  # Decode steps are graphs, whose kernels are found through one launch.
        assert min(profile[kind][part] for part in ("products", "attention", "other")) > 0
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    launched = {each["args"].get("correlation") for each in events if each.get("cat", "").startswith("cuda_")}
    traced = [each["args"]["correlation"] in launched for each in events if each.get("cat") == "kernel"]
    assert sum(traced) > 0.8 * len(traced)  # A window may open on the tail of an earlier step.

    peer = measure_transformers(executor.setup.checkpoint, workload, torch.bfloat16, GPU)
    assert (peer["dtype"], peer["output_tokens"]) == ("bfloat16", 32 * 48)


def test_measured_rates_are_near_the_table():
    rates = measure_rates(GPU, torch.bfloat16)
    print(torch.cuda.get_device_name(), rates)
    assert min(rates.read_bytes_per_s, rates.plain_flops, rates.fp8_flops) > 0
    if known := KNOWN_RATES.get(torch.cuda.get_device_name()):
        for name in ("read_bytes_per_s", "plain_flops", "fp8_flops"):
            assert (
                0.5 < getattr(rates, name) / getattr(known, name) < 2
            )  # A slip in the count, not the speed.


def test_agreement_with_the_cpu(tmp_path):
    folder, texts = (
        save_tiny_model(tmp_path, **SHAPE, initializer_range=0.03),
        ["The cat sat on the mat. " * 9],
    )
    build = {"max_batch_size": 2, "max_num_tokens": 128}
    with (
        closing(start(folder, GPU, build=build)) as first,
        closing(start(folder, GPU, build=build)) as second,
    ):
        same = accuracy.agreement(first, second, texts)
    with closing(start(folder)) as on_cpu:
        assert same["perplexity"] == pytest.approx(accuracy.perplexity(on_cpu, texts)["perplexity"], rel=0.02)
    assert same["kl_divergence"] < 1e-4
