"""Sweeps and comparisons, on reports that are written by hand."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.bench.compare import compare
from llmctl.bench.gates import BENCH_METRICS, Gate, enforce
from llmctl.bench.metrics import combine
from llmctl.bench.report import read_report
from llmctl.bench.sweep import conclude, parse_sweeps
from llmctl.recipes.errors import GateError, InputError


def report(speed=1000.0, ttft=50.0, stdev=None, workload=(), **more):
    spread = {"repeat": 4, "spread": {"output_tokens_per_s": {"stdev": stdev}}} if stdev else {}
    return {
        "format_version": 1,
        "kind": "bench",
        "device": "H100",
        "backend": "torch",
        "workload": {
            "digest": "abc",
            "dataset": "a.jsonl",
            "concurrency": None,
            "goodput": {},
            **dict(workload),
        },
        "output_tokens_per_s": speed,
        "ttft_ms": {"p50": ttft, "p99": ttft},
        **spread,
        **more,
    }


def failed(result):
    return [gate["gate"].split()[0] for gate in result["gates"] if not gate["met"]]


@pytest.mark.parametrize(
    ("old", "new", "worse"),
    [
        (report(), report(950), []),
        (report(), report(949), ["output_tokens_per_s"]),
        (report(), report(2000, ttft=10), []),
        (report(), report(ttft=53), ["ttft_ms.p50", "ttft_ms.p99"]),
        (report(stdev=30), report(901, stdev=40), []),  # Two standard errors of the difference are 5%.
        (report(stdev=30), report(899, stdev=40), ["output_tokens_per_s"]),
    ],
)
def test_a_regression_is_what_exceeds_the_limit_and_the_spread(old, new, worse):
    assert failed(compare(old, new, 5)) == worse


def test_metrics_can_be_chosen_and_no_limit_means_no_gate():
    assert failed(compare(report(), report(ttft=99), 5, ["output_tokens_per_s"])) == []
    assert compare(report(), report(1), None)["gates"] == []


@given(st.floats(1, 1e6), st.floats(1, 1e6), st.floats(0, 100))
def test_getting_faster_never_fails(one, other, limit):
    assert failed(compare(report(min(one, other)), report(max(one, other)), limit)) == []


@pytest.mark.parametrize(
    "change",
    [
        {"device": "H200"},
        {"weights": "random"},
        {"workload": {"digest": "d"}},
        {"workload": {"concurrency": 2}},
    ],
)
def test_another_card_or_workload_is_objected_to(change):
    with pytest.raises(InputError, match="--force"):
        compare(report(), report(**change), 5)
    assert len(compare(report(), report(**change), 5, force=True)["differences"]) == 1


def test_the_same_requests_from_a_moved_file_are_the_same_workload():
    assert compare(report(), report(workload={"dataset": "b.jsonl"}), 5)["differences"] == []


@pytest.mark.parametrize("speed", [None, "fast", float("nan"), True])
def test_a_damaged_metric_never_passes(speed):
    with pytest.raises(InputError, match="no usable output_tokens_per_s"):
        compare(report(), report(speed), 5)


@pytest.mark.parametrize("speed", [10**400, 1e308, float("inf")], ids=["integer", "large", "infinite"])
def test_a_number_that_would_overflow_never_passes(speed):
    for old, new in ((report(), report(speed)), (report(), report(1, stdev=speed))):
        with pytest.raises(InputError, match="no usable"):
            compare(old, new, 5)


def test_an_old_report_without_its_throughput_is_damaged():
    with pytest.raises(InputError, match="old report has no usable output_tokens_per_s"):
        compare(report(None), report(1), 5)


@pytest.mark.parametrize("runs", [[], {}, None, 3, [1], [report(), report(1)]])
def test_damaged_runs_never_pass(runs):
    with pytest.raises(InputError, match="`runs` is damaged"):
        compare(report(runs=runs), report(runs=runs), 5)


def scores(perplexity, error):
    return {"kind": "eval", "perplexity": perplexity, "perplexity_stderr": error}


def test_the_standard_errors_of_scores_are_their_noise(caplog):
    result = compare(scores(20, 0.3), scores(21.1, 0.4), 1)
    assert (result["changes"][0]["noise"], failed(result)) == (pytest.approx(5), [])
    assert "raise --samples" in caplog.text
    assert failed(compare(scores(20, 0.3), scores(21.3, 0.4), 1)) == ["perplexity"]
    assert compare(scores(20, None), scores(21, None), 1)["changes"][0]["noise"] == 0  # A single text.


def test_a_regression_is_not_excused_by_the_scatter_that_it_brings():
    assert failed(compare(scores(20, 0.3), scores(1e6, 9e5), 5)) == ["perplexity"]

    def repeated(*speeds):
        return {**report(), **combine([{"output_tokens_per_s": speed} for speed in speeds])}

    assert failed(compare(repeated(990.0, 1010.0), repeated(10.0, 800.0), 5)) == ["output_tokens_per_s"]
    assert failed(compare(repeated(990.0, 1010.0), repeated(10.0, 1000.0), 5)) == []


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), None])
@pytest.mark.parametrize("relation", [">=", "<=", ">", "<", "=="])
def test_a_gate_is_met_only_by_a_finite_number(value, relation):
    outcome = Gate.parse(f"output_tokens_per_s{relation}5", BENCH_METRICS).check(report(value))
    assert (outcome["met"], outcome["value"]) == (False, None)


def test_sweeps_are_compared_setting_by_setting():
    def sweep(*speeds):
        return conclude([report(speed, setting={"k": str(index)}) for index, speed in enumerate(speeds)], [])

    gates = compare(sweep(100, 900), sweep(50, 900), 5)["gates"]
    assert [gate["gate"] for gate in gates if not gate["met"]] == ["output_tokens_per_s within 5% at k=0"]
    with pytest.raises(InputError, match="only one has k=2"):
        compare(sweep(1, 2), sweep(1, 2, 3), 5)


def test_reports_are_versioned(tmp_path):
    file = tmp_path / "r.json"
    file.write_text(json.dumps(report()), encoding="utf-16")  # As PowerShell redirects it.
    assert read_report(file) == report()
    for content, message in (({**report(), "format_version": 2}, "upgrade"), ({"a": 1}, "not a report")):
        file.write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            read_report(file)


def test_sweep_values_may_be_lists_and_workload_keys_vary_fastest():
    settings = parse_sweeps(["request-rate=1, 2", "runtime.cuda_graph_batch_sizes=[1,2],[4]"])
    assert [tuple(each.values()) for each in settings] == [
        ("[1,2]", "1"),
        ("[1,2]", "2"),
        ("[4]", "1"),
        ("[4]", "2"),
    ]
    assert "bench.request_rate" in settings[0]


def test_goodput_limits_choose_the_best_setting_too():
    limits = {"goodput": {"ttft_ms": 60, "tpot_ms": None}}
    runs = [report(speed, ttft, workload=limits, setting={}) for speed, ttft in ((1, 10), (5, 60), (9, 61))]
    assert conclude(runs, [])["output_tokens_per_s"] == 5


def test_with_all_back_ends_each_must_meet_the_gates():
    runs = [
        report(speed, backend=name, setting={"backend": name})
        for name, speed in (("tensorrt", 1), ("torch", 9))
    ]
    gates = [Gate.parse("output_tokens_per_s >= 5", BENCH_METRICS)]
    enforce(conclude(runs, gates))
    with pytest.raises(GateError, match="at backend=tensorrt"):
        enforce(conclude(runs, gates, each_backend=True))
