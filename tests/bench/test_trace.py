import gzip
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.bench.benchmark import run_benchmark
from llmctl.bench.trace import STEP, breakdown, kind_of, step_times
from llmctl.recipes.bench_options import BenchConfig
from tests.bench.helpers import start


def event(category, name, start, end, **args):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start, "args": args}


# The host runs ahead: it has launched both steps before the first one's kernels end.
EVENTS = [
    {"ph": "M", "name": "process_name", "args": {"name": "python"}},
    event("kernel", "nvjet_of_an_earlier_step", 0, 90, correlation=1),
    event("user_annotation", STEP, 10, 50),
    event("cuda_runtime", "cudaMemcpyAsync", 11, 12, correlation=2),
    event("cuda_driver", "cuLaunchKernelEx", 13, 14, correlation=3),
    event("cuda_runtime", "cudaLaunchKernelExC", 15, 16, correlation=4),
    event("user_annotation", STEP, 60, 210),
    event("cuda_runtime", "cudaGraphLaunch", 61, 70, correlation=5),
    event("user_annotation", STEP, 220, 320),
    event("gpu_user_annotation", STEP, 95, 200),
    event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 95, 99, correlation=2),
    event("kernel", "add_norm_kernel", 100, 120, correlation=3),
    event("kernel", "nvjet_qqtst_128x128", 130, 200, correlation=4),
    event("kernel", "thin_linear_kernel", 210, 250, correlation=5),
    event("kernel", "decode_attention_kernel", 215, 290, correlation=5),
    event("kernel", "sample_kernel", 255, 300, correlation=5),
]


def test_overlapping_kernels_share_no_time_and_gaps_are_told_apart():
    eager, graph, empty = step_times(EVENTS, on_gpu=True)
    assert eager.kernels == {"add_norm_kernel": 20, "nvjet_qqtst_128x128": 70}
    assert graph.kernels == {"thin_linear_kernel": 40, "decode_attention_kernel": 40, "sample_kernel": 10}
    assert (eager.gap_before, eager.idle_within, graph.gap_before, graph.idle_within) == (None, 10, 10, 0)
    assert not empty.calls


def test_each_kind_of_step_weighs_as_often_as_it_ran():
    eager, graph, _ = step_times(EVENTS, on_gpu=True)
    result = breakdown([([eager], 1), ([graph], 9)])
    parts = [
        result[name] for name in ("step_ms", "products", "attention", "other", "idle", "idle_between_steps")
    ]
    assert parts == pytest.approx([0.1, 0.43, 0.36, 0.11, 0.10, 0.09])
    assert result["top_kernels"][0]["share"] == pytest.approx(0.36)


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(0, 2)), min_size=1, max_size=25)
)
def test_busy_time_is_the_union_and_idle_time_the_rest(kernels):
    events = [event("user_annotation", STEP, 10 * step, 10 * step + 5) for step in range(3)]
    events += [
        event("cuda_runtime", "launch", 10 * step + 1, 10 * step + 2, correlation=step) for step in range(3)
    ]
    events += [event("kernel", "k", at, at + length, correlation=step) for at, length, step in kernels]
    steps = step_times(events, on_gpu=True)
    busy = len({tick for at, length, _ in kernels for tick in range(at, at + length)})
    whole = max(at + length for at, length, _ in kernels) - min(at for at, _, _ in kernels)
    assert sum(step.kernels["k"] for step in steps) == busy
    assert sum(step.idle_within + (step.gap_before or 0) for step in steps) == whole - busy


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            "products",
            "nvjet_tst_64x8 sm90_xmma_fprop cutlass::Kernel2<s16816> ampere_sgemm tiled_linear_kernel",
        ),
        ("attention", "prefill_attention_kernel merge_attention_kernel fmha_cutlassF_bf16"),
        ("other", "swiglu_kernel rope_cache_kernel at::native::indexSelectLargeIndex"),
    ],
)
def test_kernels_are_sorted_by_name(kind, names):
    assert {kind_of(name) for name in names.split()} == {kind}


def test_a_real_profile_covers_both_kinds_of_step_and_leaves_the_timed_run_alone(tiny_llama, tmp_path):
    trace = tmp_path / "new" / "trace.json.gz"
    with closing(start(tiny_llama)) as executor:
        report = run_benchmark(executor, BenchConfig(isl=16, osl=20, num_requests=24), trace=trace)
        assert not executor.has_work
    profile = report["profile"]
    assert (profile["num_requests"], profile["prefill"]["steps"], profile["decode"]["steps"]) == (8, 1, 19)
    assert report["output_tokens"] == 24 * 20
    assert sum(profile[part] for part in ("products", "attention", "other", "idle")) == pytest.approx(1)
    assert min(profile["products"], profile["attention"]) > 0
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sum(each["name"] == STEP for each in events) == profile["recorded_steps"] == 4
