"""Closed pipes and full disks, in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MISSED = "compare old.json new.json --max-regression 5 --report out.json"


@pytest.fixture(autouse=True)
def files(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\nbench: {{isl: 4, osl: 2}}\n")
    for name, speed in (("old", 100), ("new", 50)):
        report = {"format_version": 1, "kind": "bench", "output_tokens_per_s": speed}
        Path(f"{name}.json").write_text(json.dumps(report))


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def llmctl(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    command = ["sh", "-c", f'exec "$0" -m llmctl {line}', sys.executable]
    return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, timeout=300)


@pytest.mark.parametrize(
    ("line", "status", "result"),
    [
        ("bench -r r.yaml --require 'output_tokens_per_s>=1e12' --report out.json", 3, "out.json"),
        ("build -r r.yaml --output engine", 0, "engine/manifest.json"),
        (MISSED, 3, "out.json"),
        (f"{MISSED} --json --debug", 3, "out.json"),
        (f"{MISSED} >&- 2>&-", 3, "out.json"),
        ("recipes check r.yaml absent.yaml --json", 2, None),
        ("build --no-such-flag", 2, None),
        ("--help", 0, None),
    ],
)
def test_a_closed_pipe_changes_neither_the_work_nor_the_status(closed_pipe, line, status, result):
    assert llmctl(line, closed_pipe, closed_pipe).returncode == status
    assert result is None or json.loads(Path(result).read_text())


def test_run_stops_for_a_closed_stdout_but_not_for_a_closed_stderr(closed_pipe):
    Path("p.jsonl").write_text('{"input_ids": [1]}\n{"input_ids": [999]}\n')
    line = "run -r r.yaml --json --max-tokens 1 --input p.jsonl"
    stopped = llmctl(line, stdout=closed_pipe)
    assert (stopped.returncode, "error" in stopped.stderr) == (0, False)  # It never came to the bad line.
    whole = llmctl(line, stderr=closed_pipe)
    assert (whole.returncode, len(whole.stdout.splitlines())) == (2, 2)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("line", "status"), [("--version", 2), ("compare old.json old.json --report out.json", 2), (MISSED, 3)]
)
def test_a_full_stdout_is_an_error_and_the_reports_are_still_written(line, status):
    done = llmctl(f"{line} > /dev/full")
    assert done.returncode == status
    assert done.stderr.endswith(
        "stdout could not be written: No space left on device; redirect it elsewhere\n"
    )
    assert Path("out.json").exists() == ("--report" in line)
