"""examples/github-actions.yml. Its scripts run as GitHub runs them, and its actions are left out."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from llmctl import load_recipe
from llmctl.cli.app import app

WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions.yml"

STAND_IN = """#!/bin/bash
# An llmctl that notes its arguments, writes its reports, and exits 3 if it is the command in $FAILS.
printf '%q ' "$@" >> calls; echo >> calls; mkdir -p reports; command=$1
while [ $# -gt 0 ]; do [ "$1" = --report ] && echo "$command $RUN" > "$2"; shift; done
[ "$command" != "${FAILS:-}" ] || exit 3
"""


def run_job(event, programs, **variables):
    """The status of the first step that failed, or 0."""
    workflow, status = yaml.safe_load(WORKFLOW.read_text()), 0
    own = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "summary.md"}
    environment = {
        **os.environ,
        **{key: str(value) for key, value in workflow["env"].items()},
        **own,
        **variables,
    }
    for step in workflow["jobs"]["measure"]["steps"]:
        if "run" not in step or step["name"] == "Install":
            continue
        if step["if"] != "always()":
            _, relation, name = shlex.split(step["if"])
            if status or (name == event) != (relation == "=="):
                continue
        outcome = subprocess.run(["bash", "-e", "-c", step["run"]], env=environment)
        status = status or outcome.returncode
    return status


def test_every_check_runs_with_real_flags_and_only_a_passing_push_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("llmctl").write_text(STAND_IN)
    Path("llmctl").chmod(0o755)
    assert run_job("push", tmp_path, RUN="1") == 0
    assert [run_job("push", tmp_path, RUN="2", FAILS=name) for name in ("bench", "eval", "compare")] == [
        3
    ] * 3
    assert run_job("pull_request", tmp_path, RUN="3") == run_job("workflow_dispatch", tmp_path, RUN="4") == 0
    assert Path("baseline.json").read_text() == "bench 1\n"
    assert Path("summary.md").read_text().count("compare 2") == 3
    calls = [shlex.split(line) for line in Path("calls").read_text().splitlines()]
    assert {call[0] for call in calls} == {"bench", "eval", "compare", "tune"}
    for name, *arguments in calls:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.heavy
def test_with_the_real_commands(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_text('{"text": "One story goes on."}\n{"text": "And so does another."}\n')
    recipe = f"model: {tiny_llama}\nbuild: {{max_batch_size: 2}}\nbench: {{isl: 12, osl: 4}}\n"
    Path("recipe.yaml").write_text(
        recipe + "quantization: {algo: none, calibration: {dataset: self, samples: 1}}"
    )
    programs, loose = Path(sys.executable).parent, {"LATENCY": "tpot_ms.p99<=1e6", "MAX_REGRESSION": "1e9"}
    assert run_job("push", programs, **loose) == 0
    assert run_job("pull_request", programs, **loose | {"LATENCY": "tpot_ms.p99<=0"}) == 3
    assert run_job("workflow_dispatch", programs, **loose, BUDGET="120") == 0
    assert load_recipe("reports/tuned.yaml").bench.concurrency
    assert all(part in Path("summary.md").read_text() for part in ("NOT MET", "Comparison", "Winner"))


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, which conda-forge has")
def test_actionlint_finds_nothing():
    subprocess.run(["actionlint", WORKFLOW], check=True)
