"""The timed run and the metrics' arithmetic, on a scripted clock."""

import gc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.bench.metrics import combine, measure
from llmctl.bench.timed_run import Run, run_workload
from llmctl.bench.workload import Workload
from llmctl.recipes.bench_options import BenchConfig, GoodputConfig
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput


class Scripted:
    """An executor whose every step takes one second, and gives each request of its batch one token."""

    def __init__(self, batch):
        self.setup = SimpleNamespace(limits=SimpleNamespace(max_batch_size=batch))
        self.now, self.live, self.most_live, self.collecting = 100.0, [], 0, set()

    @property
    def has_work(self):
        return bool(self.live)

    def submit(self, prompt, params, adapter=None):
        assert params.ignore_eos
        assert not params.detokenize
        self.live.append((RequestOutput(0, prompt, [CompletionOutput(0)]), params.max_tokens))
        self.most_live = max(self.most_live, len(self.live))
        return self.live[-1][0]

    def step(self):
        self.now += 1
        self.collecting.add(gc.isenabled())
        batch = self.live[: self.setup.limits.max_batch_size]
        for request, length in batch:
            request.outputs[0].token_times.append(self.now)
            request.outputs[0].finish_reason = (
                "length" if len(request.outputs[0].token_times) == length else None
            )
        self.live = [entry for entry in self.live if not entry[0].finished]
        return [request for request, _ in batch]

    def sleep(self, seconds):
        self.now += seconds + 1e-9

    def run(self, lengths, arrivals=None, **config):
        workload = Workload([[1, 2]] * len(lengths), lengths, BenchConfig(**config), arrivals)
        return run_workload(self, workload, clock=lambda: self.now, sleep=self.sleep)


def first_token_seconds(run):
    return [
        each.outputs[0].token_times[0] - due for each, due in zip(run.requests, run.arrivals, strict=True)
    ]


def run_of(*requests):
    """Each request is its arrival and then its tokens' times."""
    outputs = [RequestOutput(0, [1] * 10, [CompletionOutput(0, token_times=times)]) for _, *times in requests]
    return Run(0.0, [arrival for arrival, *_ in requests], outputs, 1)


def test_metrics_are_those_worked_out_by_hand():
    run = run_of((0.0, 0.1, 0.2, 0.5), (1.0, 1.3, 1.4), (1.5, 2.0))
    metrics = measure(run, GoodputConfig())
    assert (metrics["num_requests"], metrics["input_tokens"], metrics["output_tokens"]) == (3, 30, 6)
    assert (metrics["output_tokens_per_s"], metrics["total_tokens_per_s"], metrics["requests_per_s"]) == (
        3,
        18,
        1.5,
    )
    expected = {
        "ttft_ms": (300, 300, 460, 496),  # Of 100, 300 and 500.
        "tpot_ms": (150, 150, 190, 199),  # Of 200 and 100: a request with one token has none.
        "itl_ms": (500 / 3, 100, 260, 296),  # Of 100, 300 and 100.
        "e2e_ms": (1400 / 3, 500, 500, 500),
    }
    for name, values in expected.items():
        assert [metrics[name][at] for at in ("mean", "p50", "p90", "p99")] == pytest.approx(values)
    assert "goodput_per_s" not in metrics


@pytest.mark.parametrize(
    ("limits", "good"),
    [({"ttft_ms": 350}, 2), ({"tpot_ms": 150}, 2), ({"ttft_ms": 350, "tpot_ms": 150}, 1), ({"e2e_ms": 1}, 0)],
)
def test_goodput_counts_the_requests_within_every_limit(limits, good):
    metrics = measure(run_of((0.0, 0.1, 0.2, 0.5), (1.0, 1.3, 1.4), (1.5, 2.0)), GoodputConfig(**limits))
    assert (metrics["goodput_per_s"], metrics["good_request_share"]) == (good / 2, good / 3)


def test_tokens_accepted_together_are_one_chunk():
    metrics = measure(run_of((0.0, 1.0, 2.0, 2.0, 2.0, 3.0)), GoodputConfig())
    assert (metrics["accepted_tokens_per_step"], metrics["itl_ms"]["mean"], metrics["tpot_ms"]["mean"]) == (
        2,
        1000,
        500,
    )


def test_repeats_give_the_mean_and_the_spread():
    combined = combine([measure(run_of((0.0, end)), GoodputConfig()) for end in (0.5, 0.25, 1 / 6)])
    assert combined["output_tokens_per_s"] == pytest.approx(4)
    assert combined["spread"]["output_tokens_per_s"] == pytest.approx({"stdev": 2, "min": 2, "max": 6})
    assert (combined["repeat"], combined["output_tokens"], combined["tpot_ms"]["p50"]) == (3, 1, None)


def test_waiting_in_the_queue_counts_when_all_come_at_once():
    assert first_token_seconds(Scripted(batch=2).run([2] * 5)) == [1, 1, 3, 3, 5]


def test_at_fixed_concurrency_a_request_is_sent_when_another_ends():
    run = Scripted(batch=8).run([1, 3, 2, 1], concurrency=2)
    assert run.arrivals == [100, 100, 101, 103]
    assert first_token_seconds(run) == [1, 1, 1, 1]


def test_latency_counts_from_the_scheduled_arrival():
    run = Scripted(batch=8).run([2, 1, 1], [0, 0.25, 10])
    assert first_token_seconds(run) == pytest.approx([1, 1.75, 1])  # The second came during a step.
    run = Scripted(batch=8).run([5, 1], [0, 0.5], concurrency=1)
    assert first_token_seconds(run) == pytest.approx([1, 5.5])


def test_the_collector_is_off_only_while_timing():
    executor = Scripted(batch=1)
    executor.run([2])
    assert executor.collecting == {False}
    assert gc.isenabled()


@given(
    requests=st.lists(st.tuples(st.integers(1, 5), st.floats(0, 20)), min_size=1, max_size=20),
    batch=st.integers(1, 6),
    concurrency=st.none() | st.integers(1, 6),
    timed=st.booleans(),
)
def test_every_request_runs_once_within_the_concurrency_and_never_early(requests, batch, concurrency, timed):
    lengths, arrivals = [length for length, _ in requests], sorted(at for _, at in requests)
    executor = Scripted(batch)
    run = executor.run(lengths, arrivals if timed else None, concurrency=concurrency)
    assert [len(request.outputs[0].token_times) for request in run.requests] == lengths
    assert executor.most_live <= (concurrency or len(lengths))
    assert min(first_token_seconds(run)) >= 1 - 1e-6


@given(lengths=st.lists(st.integers(1, 5), min_size=1, max_size=30), batch=st.integers(1, 6))
def test_handing_the_queue_over_in_parts_delays_nothing(lengths, batch):
    at_once = Scripted(batch)
    workload = Workload([[1]] * len(lengths), lengths, BenchConfig())
    queued = [at_once.submit([1], params) for params in workload.sampling_params()]
    while at_once.has_work:
        at_once.step()
    assert [each.outputs for each in Scripted(batch).run(lengths).requests] == [
        each.outputs for each in queued
    ]
