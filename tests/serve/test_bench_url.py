"""`bench --url`, against our server and against a scripted one that behaves as others do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from llmctl.bench.workload import Target, make_workload
from llmctl.cli.app import app
from llmctl.recipes.bench_options import BenchConfig
from llmctl.runtime.checkpoint.limits import Limits
from tests.serve.servers import KEY
from tests.tiny_models import VOCAB

SMALL = ["--isl", "40", "--osl", "6", "--num-requests", "4"]


def bench(url, *flags):
    return CliRunner().invoke(app, ["bench", "--url", url, *map(str, flags)], env={"LLMCTL_API_KEY": KEY})


@pytest.fixture
def other():
    """It sends two tokens in a chunk, an empty last chunk, comments and CRLF, and counts no cached tokens."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if not isinstance(server.bodies[-1]["prompt"], server.takes):
                return self.answer("no such prompt", 422)
            count = server.bodies[-1]["max_tokens"]
            events = [{"choices": [{"text": "ab"}]}] * (count // 2) + server.ending(count)
            self.answer(": ping\r\n\r\n" + "".join(f"data:{json.dumps(each)}\r\n\r\n" for each in events))

        def answer(self, text, status=200):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}/v1/"
        server.takes = list
        server.ending = lambda count: [
            {"choices": [{"text": "", "finish_reason": "length"}], "usage": {"completion_tokens": count}}
        ]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_it_sends_the_same_workload_and_no_run_finds_anothers_prompts(server):
    before = server.metric("generation_tokens_total")
    flags = ["--prefix-len", 32, "--concurrency", 1, "--repeat", 3, "--json"]
    report = json.loads(bench(server.url, *SMALL, *flags).stdout)
    config = BenchConfig(isl=40, osl=6, num_requests=4, prefix_len=32, concurrency=1)
    assert (
        report["workload"]
        == make_workload(config, Target(VOCAB, Limits(8, 64, 2048, 16), None, False)).describe()
    )
    assert (report["model"], report["input_tokens"], report["output_tokens"]) == ("tiny", 160, 24)
    assert server.metric("generation_tokens_total") - before == 4 + 3 * 24
    # By chance, a run's first token may be that of an earlier prompt.
    assert report["cache_hit_rate"] == pytest.approx(3 * 32 / 160, abs=1.01 / 160)
    assert (
        0 < report["ttft_ms"]["max"] <= report["e2e_ms"]["max"] < 1000 * report["spread"]["duration_s"]["max"]
    )


def test_sweeps_gates_data_sets_and_every_kind_of_report(server, tmp_path):
    (data := tmp_path / "prompts.txt").write_text("Hello\nGood morning\n")
    files = [tmp_path / f"report.{kind}" for kind in ("json", "csv", "md", "xml", "html")]
    flags = [
        "--dataset",
        data,
        "--osl",
        3,
        "--sweep",
        "request_rate=500,1000",
        "--served-model-name",
        "tuned",
    ]
    result = bench(
        server.url, *flags, "--require", "output_tokens>6", *(f"--report={file}" for file in files)
    )
    assert (result.exit_code, "output_tokens is 6" in result.stderr) == (3, True)
    assert server.url in result.stdout
    assert all(file.stat().st_size for file in files)
    assert [run["input_tokens"] for run in json.loads(files[0].read_text())["runs"]] == [17, 17]
    assert CliRunner().invoke(app, ["compare", str(files[0]), str(files[0])]).exit_code == 0


def test_another_servers_tokens_are_counted_by_its_usage(other):
    result = bench(other.url, *SMALL, "--temperature", 0.5, "--json")
    report = json.loads(result.stdout)
    assert (report["output_tokens"], report["cache_hit_rate"]) == (24, None)
    assert "the first 256 ids" in result.stderr
    sent = other.bodies[-1]
    assert (sent["model"], len(sent["prompt"]), sent["ignore_eos"]) == ("theirs", 40, True)
    assert (sent["temperature"], sent["top_p"], sent["top_k"]) == (0.5, 1, -1)


def test_a_server_that_refuses_token_ids_is_sent_text(other, tiny_llama):
    other.takes = str
    result = bench(other.url, *SMALL)
    assert (result.exit_code, "give a --model with a tokenizer" in result.stderr) == (2, True)

    result = bench(other.url, *SMALL, "--model", tiny_llama, "--json")
    assert "Sending text" in result.stderr
    texts = [body["prompt"] for body in other.bodies[-4:]]
    lengths = map(len, AutoTokenizer.from_pretrained(tiny_llama)(texts, add_special_tokens=False).input_ids)
    # A prompt may be cut within a character, which takes up to 3 tokens here.
    assert (len(set(texts)), list(lengths)) == (4, pytest.approx([40] * 4, abs=2))
    assert json.loads(result.stdout)["input_tokens"] == 160

    other.takes = ()
    result = bench(other.url, *SMALL, "--model", tiny_llama)
    assert (result.exit_code, "422: no such prompt" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ([], 1, "no finish_reason"),
        ([{"error": {"message": "out of memory"}}], 1, "out of memory"),
        ([[1]], 1, "not in OpenAI's format"),
        ([{"choices": [{"finish_reason": "stop"}]}], 0, "sends no usage"),
        ([{"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 2}}], 0, "lengths differ"),
    ],
)
def test_a_server_that_falls_short_is_reported(other, ending, status, said):
    other.ending = lambda count: ending
    result = bench(other.url, *SMALL)
    assert (result.exit_code, said in result.stderr) == (status, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--api-key", "wrong"], "give --api-key"),
        (["--served-model-name", "large"], "serves tiny, tuned"),
        (["--isl", 3000], "max_seq_len is 2048"),
        (["--require", "ceiling.share>0.5"], "can't be measured with --url"),
        (["--sweep", "runtime.max_batch_size=1,2"], "can't be set"),
        (["--backend", "torch"], "can't be set"),
        (["--lora", "random:1:8"], "can't send adapters"),
        (["--profile"], "leave out --url"),
        (["--url", "127.0.0.1:8000"], "must look like"),
    ],
)
def test_what_a_server_cant_do_is_refused(server, flags, said):
    result = bench(server.url, *flags)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
