"""`bench`, `eval` and `compare`, through the real command line."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from llmctl.bench.gates import BENCH_METRICS
from llmctl.bench.report import flatten
from llmctl.cli.app import app
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.engine import Engine

BENCH = "bench --recipe r.yaml"


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\nbench: {{isl: 12, osl: 4}}\n")
    rows = [{"article": f"Story number {n} goes on for a while.", "highlights": "A story"} for n in range(3)]
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def invoke(line, *more, status=0):
        result = CliRunner().invoke(app, [*line.split(), *map(str, more)])
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line and status in (0, 3) else result

    return invoke


def test_prefixes_the_trace_the_length_and_the_metric_follow_their_flags(cli):
    shared = f"{BENCH} --json --isl 65 --prefix-len 64 --num-requests 4 --concurrency 1"
    assert [round(4 * cli(f"{shared} --num-prefixes {n}")["cache_hit_rate"]) for n in (1, 2)] == [3, 2]
    old = cli(f"{BENCH} --json --num-requests 2 --trace mine.json --report old.json")
    assert json.loads(Path("mine.json").read_text())["traceEvents"]
    Path("new.json").write_text(json.dumps({**old, "output_tokens_per_s": old["output_tokens_per_s"] / 2}))
    cli("compare old.json new.json --max-regression 5", status=3)
    cli("compare old.json new.json --max-regression 5 --metric ttft_ms.p50")
    assert cli("eval --recipe r.yaml --dataset texts.jsonl --max-length 9 --json")["tokens"] == 3 * 8


def test_the_json_holds_the_contract_and_every_metric_that_a_gate_can_name(cli):
    report = cli(
        f"{BENCH} --json --num-requests 5 --seed 7 --goodput ttft:1e6 --profile --baseline transformers"
    )
    assert (report["backend"], report["num_requests"], report["output_tokens"]) == ("torch", 5, 20)
    assert report["output_tokens_per_s"] == pytest.approx(20 / report["duration_s"])
    assert [name for name in BENCH_METRICS if flatten(report).get(name) is None] == []
    assert (report["format_version"], report["workload"]["seed"], report["recipe"]["bench"]["seed"]) == (
        1,
        7,
        7,
    )
    assert report["workload"]["input_lengths"] == {"min": 12, "mean": 12, "max": 12}
    assert {"torch", "llmctl", "python"} <= report["versions"].keys()
    assert (report["baseline"]["output_tokens"], report["good_request_share"]) == (20, 1)
    assert Path(report["profile"]["trace"]).is_file()


def test_random_weights_need_no_tokenizer_and_every_report_says_so(cli, tiny_llama):
    Path("shape").mkdir()
    Path("shape/config.json").write_text((tiny_llama / "config.json").read_text())
    names = [f"out.{kind}" for kind in ("json", "csv", "md", "xml", "html")]
    line = f"{BENCH} --model shape --set weights=random --set quantization.algo=fp8 --top-p 0.9 --top-k 5"
    assert "RANDOM weights" in cli(line, *(f"--report={name}" for name in names)).stdout
    for name in names:
        assert any(mark in Path(name).read_text() for mark in ("RANDOM", '"random"', ",random,"))


def test_only_a_shared_prefix_is_found_in_the_cache_even_when_repeated(cli):
    line = f"{BENCH} --json --isl 80 --concurrency 1 --num-requests 4 --repeat 2"
    assert cli(line)["cache_hit_rate"] == 0
    report = cli(f"{line} --prefix-len 64")
    assert report["cache_hit_rate"] == 3 * 64 / (4 * 80)
    assert report["spread"]["cache_hit_rate"]["stdev"] == 0


def test_a_data_set_is_not_cut_to_the_recipe_s_lengths(cli):
    Path("w.jsonl").write_text(json.dumps({"input_ids": [1] * 30, "output_tokens": 7}))
    report = cli(f"{BENCH} --json --dataset w.jsonl --request-rate 100")
    assert (report["input_tokens"], report["output_tokens"]) == (30, 7)


def test_a_missed_gate_exits_3_after_the_reports_are_written(cli):
    result = cli(f"{BENCH} --require output_tokens>=32 --require TTFT_ms.p99<0 --report out/r.xml", status=3)
    assert "ttft_ms.p99<0 was not met" in result.stderr
    cases = ElementTree.parse("out/r.xml").findall("testsuite/testcase")
    assert [(case.get("name"), case.find("failure") is None) for case in cases] == [
        ("output_tokens>=32", True),
        ("ttft_ms.p99<0", False),
    ]
    assert "was not measured" in cli(f"{BENCH} --osl 1 --require tpot_ms.p50<1e9", status=3).stderr


def test_a_failed_baseline_exits_1_and_the_timed_result_is_kept(cli, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("llmctl.bench.baseline.load_model", too_large)
    line = f"{BENCH} --baseline transformers --report r.json --report r.xml"
    assert "does not fit" in cli(line, status=1).stderr
    assert ElementTree.parse("r.xml").getroot().get("failures") == "1"
    assert json.loads(Path("r.json").read_text())["output_tokens"] == 32


@pytest.mark.parametrize("line", [BENCH, "eval --recipe r.yaml --dataset texts.jsonl"])
def test_a_request_that_fails_is_never_measured(cli, monkeypatch, line):
    forward = TorchBackend.forward
    monkeypatch.setattr(TorchBackend, "forward", lambda *arguments: forward(*arguments) * torch.nan)
    assert "logits are NaN or infinite" in cli(f"{line} --report r.json", status=2).stderr
    assert not Path("r.json").exists()


def test_a_sweep_loads_each_engine_once_and_marks_the_best_within_the_limits(cli, monkeypatch):
    starts, start = [], Engine.start
    monkeypatch.setattr(Engine, "start", lambda *arguments: starts.append(1) or start(*arguments))
    line = f"{BENCH} --json --sweep concurrency=1,8 --sweep runtime.max_batch_size=2,8"
    report = cli(f"{line} --require peak_batch==2 --report r.csv")
    assert ([run["peak_batch"] for run in report["runs"]], len(starts)) == ([1, 2, 1, 8], 2)
    assert [run["best"] for run in report["runs"]] == [False, True, False, False]
    assert report["setting"] == {"runtime.max_batch_size": "2", "bench.concurrency": "8"}
    assert [row["peak_batch"] for row in csv.DictReader(Path("r.csv").read_text().splitlines())] == list(
        "1218"
    )
    assert not any(run["best"] for run in cli(f"{line} --require peak_batch>8", status=3)["runs"])


def test_a_sweep_over_recipes(cli):
    Path("half.yaml").write_text(Path("r.yaml").read_text() + "dtype: bfloat16\n")
    report = cli("bench --json --sweep recipe=r.yaml,half.yaml")
    assert [run["dtype"] for run in report["runs"]] == ["float32", "bfloat16"]


def test_all_back_ends_says_which_could_not_run(cli):
    report = cli(f"{BENCH} --json --backend all")
    assert (report["backend"], report["skipped"]) == ("torch", {"tensorrt": "it needs an NVIDIA GPU"})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_text_from_users_stays_text(cli):
    name = "=[red]<img src=x>|*a* _b_ [c](d) :smile: &amp;\x1b\n.txt"
    shown = name.replace("\x1b\n", r"\x1b\n")
    Path(name).write_text("Hello")
    reports = [f"--report=r.{kind}" for kind in ("csv", "md", "xml", "html")]
    line = "eval --recipe r.yaml --dataset"
    assert shown in cli(line, name, *reports).stdout
    assert next(csv.DictReader(Path("r.csv").read_text().splitlines()))["workload.dataset"] == f"'{shown}"
    assert ElementTree.parse("r.xml").find(".//property[@name='workload.dataset']").get("value") == shown
    for html in (
        Path("r.html").read_text(),
        MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text()),
    ):
        assert shown in Page(html).text
        assert not Page(html).tags & {"img", "a", "em", "script", "link"}


@pytest.mark.parametrize(
    ("task", "scores"),
    [
        ("perplexity", ["perplexity"]),
        ("ROUGE", ["rouge1", "rouge2", "rougeL"]),
        ("agreement", ["top1_agreement", "kl_divergence"]),
    ],
)
def test_eval_tasks_and_their_gates(cli, task, scores):
    line = f"eval --recipe r.yaml --json --dataset texts.jsonl --task {task} --samples 2"
    report = cli(f"{line} --require {scores[-1]}<-1 --report e.json", status=3)
    assert report["samples"] == 2
    assert all(report[name] >= 0 and report[f"{name}_stderr"] >= 0 for name in scores)
    assert scores[0] in cli("compare e.json e.json --max-regression 0").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{BENCH} --require output_tokens_per_s", "in quotes"),
        (f"{BENCH} --require output_tokens_per_s>nan", "a number"),
        (f"{BENCH} --require ttft.p99<5", "did you mean ttft_ms.p99"),
        (f"{BENCH} --require goodput_per_s>1", "only measured with --goodput"),
        (f"{BENCH} --report r.pdf", "must end in"),
        (f"{BENCH} --report r.yaml/r.json", "not a writable folder"),
        (f"{BENCH} --isl 0", "bench.isl"),
        (f"{BENCH} --top-p 2", "bench.top_p"),
        (f"{BENCH} --request-rate 0", "bench.request_rate"),
        (f"{BENCH} --isl 2000 --osl 49", "max_seq_len is 2048"),
        (f"{BENCH} --goodput itl:5", "expected ttft, tpot or e2e"),
        (f"{BENCH} --baseline vllm", "only baseline"),
        (f"{BENCH} --baseline transformers --request-rate 2", "as they arrive"),
        (f"{BENCH} --sweep concurrency", "its values"),
        (f"{BENCH} --sweep concurrency=1,0", "concurrency"),
        (f"{BENCH} --sweep concurency=1,2", "did you mean"),
        (f"{BENCH} --sweep isl=1,2 --isl 3", "by a flag and by --sweep"),
        (f"{BENCH} --dataset absent.jsonl", "does not exist"),
        ("eval --recipe r.yaml --task bleu", "expected one of"),
        ("eval --recipe r.yaml --require rouge1>5", "only measured with --task rouge"),
        ("eval --recipe r.yaml --reference x", "belongs to --task agreement"),
        ("eval --recipe r.yaml --dataset r.yaml --task rouge", "r.yaml:1: expected a field 'highlights'"),
        (f"{BENCH} --goodput ttft:1,ttft:2", "two limits"),
        (f"{BENCH} --trace t.json --report t.json", "which is the trace"),
        ("eval --recipe r.yaml --dataset d.json --report ./d.json", "which is the data set"),
        ("bench --recipe= --require output_tokens>0", "--recipe is empty"),
        ("bench --model=", "--model is empty"),
        ("eval --recipe r.yaml --task agreement --reference=", "--reference is empty"),
        ("compare r.yaml r.yaml", "not valid JSON"),
        ("compare a.json b.json --report b.json", "would overwrite"),
        ("compare a.json b.json --max-regression -1", "0 or more"),
    ],
)
def test_bad_input_exits_2_before_an_engine_is_loaded(cli, monkeypatch, line, message):
    monkeypatch.delattr(Engine, "start")
    assert message in cli(line, status=2).stderr
