"""`run --output`, on one engine. tests/serve/test_replicas.py runs it on Ray."""

import json

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from llmctl.api.batch_run import LOCK
from llmctl.cli.app import app


@pytest.fixture
def run(tiny_llama, tmp_path):
    """On 70 prompts, which make three parts."""
    rows = [json.dumps({"id": number, "prompt": f"Row {number}"}) for number in range(70)]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    usual = [
        "--model",
        tiny_llama,
        "--backend=torch",
        "--set=dtype=float32",
        "--max-seq-len=64",
        "--max-tokens=3",
    ]
    return lambda *flags: CliRunner().invoke(
        app, list(map(str, ["run", *usual, "--input", tmp_path / "in.jsonl", *flags]))
    )


def test_the_parts_hold_what_json_prints_and_only_missing_ones_run_again(run, tmp_path):
    folder, expected = tmp_path / "out", run("--json").stdout
    assert run("--output", folder).exit_code == 0
    parts = sorted(folder.glob("*.jsonl"))
    inodes = [part.stat().st_ino for part in parts]
    parts[1].rename(folder / ".llmctl-0.partial")
    assert "Resuming: 38 of 70" in run("--output", folder).stderr
    assert "".join(part.read_text() for part in parts) == expected
    assert [part.stat().st_ino for part in parts[::2]] == inodes[::2]
    assert not [*folder.glob("*.partial"), *folder.glob(".llmctl-prompts")]

    assert "differs in its flags" in run("--output", folder, "--max-tokens=4").stderr
    assert "differs in its model" in run("--output", folder, "--set=dtype=bfloat16").stderr
    (tmp_path / "in.jsonl").write_text('{"prompt": "Another"}')
    assert "differs in its prompts" in run("--output", folder).stderr
    assert "".join(part.read_text() for part in parts) == expected


def test_a_refused_prompt_has_its_line_and_fails_every_run(run, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a" * 99}) + '\n{"prompt": "\\"error\\": "}')
    for _ in range(2):
        result = run("--output", tmp_path / "out")
        assert (result.exit_code, "1 of 2 prompts could not be run" in result.stderr) == (2, True)


def test_a_folder_that_is_not_the_runs_own_is_refused(run, tmp_path):
    assert "holds other files" in run("--output", tmp_path).stderr
    assert "--output DIR" in run("--replicas", 2).stderr
    with FileLock(tmp_path / "out" / LOCK):
        assert "another run is writing" in run("--output", tmp_path / "out").stderr
