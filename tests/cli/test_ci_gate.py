"""examples/ci-gate.sh."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "ci-gate.sh"

STAND_IN = """#!/bin/sh
# An llmctl whose benchmark measures $SPEED, and whose comparison allows no regression at all.
case $1 in
    bench) while [ "$1" != --report ]; do shift; done; echo "$SPEED" > "$2"; exit "${BENCH_STATUS:-0}" ;;
    eval) exit "${EVAL_STATUS:-0}" ;;
    compare) [ "$(cat "$3")" -ge "$(cat "$2")" ] || exit 3 ;;
esac
"""


def run(programs, *baseline, **variables):
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", **variables}
    return subprocess.run(["sh", SCRIPT, "r.yaml", "texts.txt", *baseline], env=environment).returncode


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("llmctl").write_text(STAND_IN)
    Path("llmctl").chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("reports/bench.json", "120"),
        ("./reports/../reports/bench.json", "120"),
        ("kept/base line.json", "100"),
    ],
)
def test_only_a_passing_run_becomes_the_baseline(programs, name, last):
    baseline = Path(name)
    assert run(programs, name, SPEED="1", BENCH_STATUS="3") == 3
    assert not baseline.exists()
    assert run(programs, name, SPEED="100") == 0
    assert [run(programs, name, SPEED="50") for _ in range(2)] == [3, 3]
    assert [run(programs, name, SPEED="200", EVAL_STATUS=status) for status in "132"] == [1, 3, 2]
    assert baseline.read_text() == "100\n"
    assert run(programs, name, SPEED="120") == 0
    assert baseline.read_text() == f"{last}\n"


def test_without_a_baseline_nothing_is_compared(programs):
    assert [run(programs, SPEED=speed) for speed in ("100", "1")] == [0, 0]
    assert Path("reports/bench.json").read_text() == "1\n"


def test_with_the_real_commands(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\nbench: {{isl: 12, osl: 4}}\n")
    Path("texts.txt").write_text("One story goes on for a while.\nAnd so does another.\n")
    real = Path(sys.executable).parent, "reports/bench.json"
    limits = {"CUDA_VISIBLE_DEVICES": "", "MAX_TTFT_MS": "1e9", "MAX_REGRESSION": "1e9"}
    assert run(*real, **limits, MIN_TOKENS_PER_S="0") == 0
    first = Path("reports/bench.json").read_text()
    assert json.loads(first)["repeat"] == 3
    assert run(*real, **limits, MIN_TOKENS_PER_S="1e12") == 3
    suites = [ElementTree.parse(f"reports/{name}.xml").getroot() for name in ("bench", "eval", "compare")]
    assert [suite.get("failures") for suite in suites] == ["1", "0", "0"]
    assert run(*real, **limits, MIN_TOKENS_PER_S="fast") == 2
    assert Path("reports/bench.json").read_text() == first
