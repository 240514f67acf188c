"""`eval`'s sweeps, and an engine that has lost its model."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llmctl.cli.app import app


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    shutil.copytree(tiny_llama, "model")
    Path("r.yaml").write_text("model: ./model\nbackend: torch\n")
    Path("texts.txt").write_text("One story goes on for a while.\nAnd so does another.\n")

    def invoke(line, status=0):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == status, result.output
        return result.output

    return invoke


def test_a_sweep_ranks_settings_by_accuracy_and_passes_if_one_does(cli):
    sweep = (
        "eval -r r.yaml --dataset texts.txt --task agreement --sweep runtime.kv_cache_config.dtype=fp8,auto"
    )
    shown = cli(f"{sweep} --require kl_divergence<1e-6 --report old.json --report old.html")
    assert "Most accurate: runtime.kv_cache_config.dtype=auto" in shown
    runs = json.loads(Path("old.json").read_text())["runs"]
    assert [(run["within_limits"], run["best"]) for run in runs] == [(False, False), (True, True)]
    assert "dtype=fp8" in cli("compare old.json old.json --max-regression 0")
    assert "None is within the limits" in cli(f"{sweep} --require top1_agreement>1", status=3)
    assert "no workload" in cli("eval -r r.yaml --sweep concurrency=1,2", status=2)


def test_a_moved_engine_names_the_reference_flag(cli):
    cli("build -r r.yaml --output engine")
    Path("model").rename("elsewhere")
    agreement = "eval --engine engine --dataset texts.txt --task agreement"
    assert "with --reference" in cli(agreement, status=2)
    cli(f"{agreement} --reference ./elsewhere --require top1_agreement==1")
