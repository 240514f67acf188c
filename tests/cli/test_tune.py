"""`llmctl tune`, through the real command line and on the real CPU."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llmctl.bench.cells import SIMULATED
from llmctl.cli.app import app
from tests.format_cases import tiny_compressed

TUNE = "tune -r r.yaml --output tuned.yaml"


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("llmctl.runtime.host.machine.find_gpu", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbench: {{isl: 12, osl: 4}}\n")
    Path("texts.txt").write_text("One story goes on for a while.\nAnd so does another.\n")
    Path("one.txt").write_text("Only one.\nOnly one.\n")

    def invoke(line, status=0):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == status, result.output
        return result

    return invoke


def test_its_recipe_builds_and_holds_its_limits(cli):
    axes = "--sweep concurrency=1,4 --sweep runtime.kv_cache_config.dtype=auto,fp8 --set quantization=null"
    speed, accuracy = "--require peak_batch>=2", "--require kl_divergence<=1e-6"
    result = cli(f"{TUNE} {axes} {speed} {accuracy} --eval-dataset texts.txt --eval-samples 2 --json")
    report = json.loads(result.stdout)
    assert (report["best"]["precision"], report["best"]["setting"]["bench.concurrency"]) == ("float32", 4)
    assert SIMULATED in result.stderr
    assert "Speed against accuracy" in Path("tuned.html").read_text()
    assert len(Path("tuned.yaml").read_text().splitlines()) < 15
    cli("build -r tuned.yaml --output engine")
    assert SIMULATED not in cli(f"bench --engine engine {speed}").stdout
    cli(f"eval --engine engine --task agreement --dataset texts.txt {accuracy}")
    assert SIMULATED in cli("bench --engine engine --set runtime.kv_cache_config.dtype=fp8").stdout


def test_an_engine_whose_model_has_gone_names_the_remedy(cli, tiny_llama):
    cli(f"build --model {shutil.copytree(tiny_llama, './gone')} --backend torch --output engine")
    shutil.rmtree("gone")
    line = "tune --engine engine --eval-dataset one.txt --output tuned.yaml"
    assert "--set model=" in cli(line, status=2).output
    assert "holds one text" in cli(f"{line} --set model={tiny_llama}", status=2).output


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--set weights=random --require perplexity_ratio<=1.02", "random weights have no accuracy"),
        ("--require tpot_ms.p98<=20", "did you mean"),
        ("--maximize goodput_per_s", "only measured with --goodput"),
        ("--maximize steps --minimize steps", "--maximize or --minimize"),
        ("--budget 0", "positive number"),
        ("--budget nan", "positive number"),
        ("--output tuned.json", "must end in .yaml"),
        ("--eval-dataset one.txt", "holds one text"),
        ("--eval-dataset texts.txt --sweep isl=1,2", "keeps the model and the requests"),
        ("--eval-dataset texts.txt --sweep concurrency=1,none,0", "concurrency"),
        ("--eval-dataset texts.txt --sweep runtime.max_batch_size=1,999", "built for at most 256"),
        ("--eval-dataset texts.txt --sweep concurrency=1,2 --concurrency 4", "by a flag and by --sweep"),
        ("--eval-dataset texts.txt --dataset texts.txt --num-requests 2", "keeps half"),
        ("--eval-dataset texts.txt --isl 4000", "max_seq_len"),
        ("--eval-dataset texts.txt --osl 1 --minimize tpot_ms.p50", "two output tokens"),
        ("--eval-dataset texts.txt --sweep quantization.algo=8", "quantization.algo"),
        ("--model quantized --require kl_divergence<=1", "name that model with --reference"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_measured(cli, flags, said, monkeypatch):
    monkeypatch.setattr("llmctl.api.tuning.lab.Lab._call", None)
    if "quantized" in flags:
        tiny_compressed(Path("quantized"))
    assert said in cli(f"{TUNE} {flags}", status=2).output
