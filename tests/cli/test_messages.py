"""Odd input and failing disks end in a message with the cause, and what is echoed stays text."""

import errno
import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from typer.testing import CliRunner

from llmctl.api import pipeline
from llmctl.cli.app import app
from llmctl.runtime.executor.runner import Runner

REPORT = {"format_version": 1, "kind": "bench", "output_tokens_per_s": 100}
ESCAPE = "\x1b]0;title\x07\x9b2J"


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\nbench: {{isl: 4, osl: 2}}\n")
    Path("a.json").write_text(json.dumps(REPORT))
    Path("t.txt").write_text("Some text.")

    def invoke(line, status=2):
        result = CliRunner().invoke(app, line.split(" "))
        assert result.exit_code == status, result.output[:2000]
        assert "--debug shows" not in result.stderr or status == 1
        return result

    return invoke


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"bench -r r.yaml --{flag} HOME"
            for flag in ("report", "trace", "dataset", "lora", "extra-options")
        ),
        *(f"eval -r r.yaml --task agreement --{flag} HOME" for flag in ("report", "dataset", "reference")),
        *(
            f"{command} --{flag} HOME"
            for command in ("build", "bench")
            for flag in ("recipe", "engine", "model")
        ),
        *(f"{command} -r r.yaml --output HOME" for command in ("build", "quantize")),
        "build -r r.yaml --model HOME",
        "build -r r.yaml --set model=HOME",
        "bench -r r.yaml --sweep dataset=HOME",
        "compare HOME a.json",
        "compare a.json a.json --report HOME",
        "inspect HOME",
        "recipes check HOME",
    ],
)
def test_the_home_of_a_user_who_does_not_exist(cli, line):
    assert "~nouser" in cli(line.replace("HOME", "~nouser/x.json")).stderr
    assert not Path("~nouser").exists()


NUMBERS = ("isl", "osl", "num-requests", "prefix-len", "concurrency", "temperature", "top-p", "repeat")


@pytest.mark.parametrize("digits", [400, 5000])
@pytest.mark.parametrize(
    "line",
    [
        *(f"bench -r r.yaml --{flag} HUGE" for flag in NUMBERS),
        "bench -r r.yaml --isl uniform:1:HUGE",
        "bench -r r.yaml --lora random:HUGE:8",
        "bench -r r.yaml --goodput ttft:HUGE",
        "bench -r r.yaml --require output_tokens>HUGE",
        "bench -r r.yaml --sweep concurrency=1,HUGE",
        "bench -r r.yaml --set runtime.max_batch_size=HUGE",
        "bench -r r.yaml --report HUGE.json",
        "eval -r r.yaml --dataset t.txt --samples HUGE",
        "eval -r r.yaml --dataset t.txt --max-length HUGE",
        "compare a.json a.json --max-regression HUGE",
        "compare a.json huge.json",
        "inspect HUGE",
    ],
)
def test_a_huge_number(cli, line, digits):
    Path("huge.json").write_text(json.dumps(REPORT).replace("100", "9" * digits))
    cli(line.replace("HUGE", "9" * digits))


@pytest.mark.parametrize("flag", ["seed", "top-k", "num-prefixes"])
def test_a_number_too_long_to_be_read(cli, flag):
    cli(f"bench -r r.yaml --{flag} {'9' * 5000}")


@pytest.mark.parametrize("depth", [100, 800, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [('{"a":', "}"), ("[", "]")])
def test_deeply_nested_reports(cli, depth, opening, closing):
    Path("deep.json").write_text(json.dumps(REPORT)[:-1] + f', "x": {opening * depth}1{closing * depth}}}')
    assert "nested" in cli("compare a.json deep.json").stderr


def test_a_report_that_can_t_be_saved_keeps_the_earlier_one_and_the_others(cli, monkeypatch):
    Path("r.json").write_text("earlier")
    replace = os.replace

    def fill_up(source, target):
        if str(target).endswith(".json"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", fill_up)
    error = cli("compare a.json a.json --report r.json --report r.md").stderr
    assert "r.json could not be written: No space left on device" in error
    assert (Path("r.json").read_text(), Path("r.md").exists()) == ("earlier", True)
    assert not list(Path().glob(".*"))


def test_a_report_is_written_into_a_pipe_and_not_over_it(cli):
    os.mkfifo("pipe.json")
    with open(os.open("pipe.json", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        cli("compare a.json a.json --report pipe.json", status=0)
        assert json.load(reader)["kind"] == "compare"
    os.symlink("loop.json", "loop.json")
    assert "symbolic links" in cli("compare a.json a.json --report loop.json").stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        *(
            (OSError(number, os.strerror(number), "a/b"), 2, f"a/b: {os.strerror(number)}; ")
            for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ELOOP)
        ),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2, "free some space"),
        (shutil.Error([("a", "b", "[Errno 28] No space left on device")]), 2, "free some space"),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), 1, "Broken pipe"),  # Of a child, say: not our stdout.
    ],
)
def test_errors_of_the_system(cli, monkeypatch, error, status, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(pipeline, "build", fail)
    assert message in cli("build -r r.yaml", status).stderr


def test_escapes_in_names_stay_text(cli, tiny_llama, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    shutil.copytree(tiny_llama, f"m{ESCAPE}")
    shutil.copy("r.yaml", f"r{ESCAPE}.yaml")
    for line, status in [
        (f"build -r r.yaml --model m{ESCAPE} --output e{ESCAPE}", 0),
        (f"quantize -r r.yaml --model m{ESCAPE}", 0),
        (f"inspect e{ESCAPE}", 0),
        (f"bench --report r{ESCAPE}.json", 0),
        (f"recipes check r{ESCAPE}.yaml", 0),
        (f"build --model absent{ESCAPE} --debug", 2),
        (f"compare a.json absent{ESCAPE}", 2),
        (f"build --flag{ESCAPE}", 2),
    ]:
        output = cli(line, status).output
        assert (r"\x1b" in output, set(output) & set("\x1b\x07\x9b")) == (True, set()), line


@pytest.mark.parametrize(
    ("key", "more"),
    [
        ("build.max_num_tokens", ""),
        ("build.max_batch_size", " --set build.max_num_tokens=1000000000000"),
        ("runtime.max_loras", ""),
        ("runtime.kv_cache_config.host_cache_size", ""),
        ("runtime.peft_cache_config.max_adapter_size", ""),
        ("runtime.peft_cache_config.optimal_adapter_size", ""),
        ("runtime.cuda_graph_max_batch_size", " --set runtime.cuda_graph_batch_sizes=[1]"),
    ],
)
def test_a_limit_that_no_machine_could_meet(cli, key, more):
    named = "max_num_tokens" if "build" in key else key.rpartition(".")[2]
    assert named in cli(f"run -r r.yaml Hello --set {key}={10**15}{more}").stderr.splitlines()[-1]


def test_a_step_that_exceeds_the_memory_is_refused_before_it_is_allocated(cli, monkeypatch):
    memory = psutil.virtual_memory()._replace(total=2**27)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (
        "a step of 1,000,000 tokens" in cli("run -r r.yaml Hello --set build.max_num_tokens=1000000").stderr
    )


def test_a_cpu_that_runs_out_of_memory_at_the_start(cli, monkeypatch):
    monkeypatch.setattr(Runner, "allocate", lambda self, plan: torch.empty(2**60, dtype=torch.uint8))
    assert "ran out of memory: lower" in cli("run -r r.yaml Hello").stderr


def test_the_cache_s_paths_stay_text(cli, monkeypatch):
    home = Path(f"home{ESCAPE}").absolute()
    (home / "engines" / f"{ESCAPE}-{'0' * 20}").mkdir(parents=True)
    monkeypatch.setenv("LLMCTL_HOME", str(home))
    for line in ("cache list", "cache prune --all"):
        output = cli(line, 0).stdout
        assert r"\x1b]0;title" in output
        assert not set(output) & set("\x1b\x07\x9b")
