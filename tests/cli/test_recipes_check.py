"""`recipes check` agrees with `build`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from llmctl.cli.app import app
from tests.format_cases import tiny_awq, tiny_compressed, tiny_gptq
from tests.tiny_models import save_tiny_model

WEIGHTS = Path("model/model.safetensors")
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def model(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_llama, "model")
    Path("r.yaml").write_text("model: ./model\nbackend: torch\n")


def cli(line):
    return CliRunner().invoke(app, line.split())


def configure(**keys):
    file = Path("model/config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), **keys}))


def change_tensors(change):
    tensors = {name: tensor.clone() for name, tensor in load_file(WEIGHTS).items()}
    change(tensors)
    save_file(tensors, WEIGHTS)


FAULTS = {
    "no config": (lambda: Path("model/config.json").unlink(), ""),
    "architecture": (lambda: configure(architectures=["GPT2LMHeadModel"], model_type="gpt2"), ""),
    "no weights": (WEIGHTS.unlink, ""),
    "cut weights": (lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-9]), ""),
    "LFS pointer": (lambda: WEIGHTS.write_text("version https://git-lfs.github.com/spec/v1\n"), ""),
    "NaN": (lambda: change_tensors(lambda tensors: tensors[UP].fill_(float("nan"))), ""),
    "length": (lambda: None, "--set build.max_seq_len=1000000"),
    "tokens": (lambda: None, "--set build.max_num_tokens=1000000000000"),
    "loss limit": (lambda: None, "--set weights=random --set quantization.max_perplexity_increase=5"),
    "ranks": (lambda: None, "--set build.tensor_parallel_size=3"),
    "groups": (lambda: None, "--set quantization.algo=int4_awq --set quantization.group_size=128"),
    "data": (
        lambda: Path("d.jsonl").write_text('{"text": 1}'),
        "--set quantization.calibration.dataset=d.jsonl",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses_what_build_refuses_in_the_same_words(fault):
    damage, flags = FAULTS[fault]
    damage()
    checked, built = cli(f"recipes check r.yaml {flags}"), cli(f"build -r r.yaml {flags}")
    assert (checked.exit_code, built.exit_code) == (2, 2)
    assert checked.stderr.splitlines()[0].removeprefix("error: r.yaml: ") in built.stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: change_tensors(lambda tensors: tensors.pop(UP)), f"{UP} is missing"),
        (lambda: configure(intermediate_size=32), "but config.json implies"),
    ],
)
def test_it_refuses_tensors_that_do_not_fit_the_config(damage, message):
    damage()
    for line in ("recipes check r.yaml", "run -r r.yaml Hello"):
        result = cli(line)
        assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "save",
    [
        tiny_awq,
        tiny_gptq,
        tiny_compressed,
        lambda folder: save_tiny_model(folder, "gemma3_text"),
        lambda folder: save_tiny_model(folder, "qwen3", shard_size="100KB"),
    ],
)
def test_it_accepts_sound_models(save):
    save(Path("other").absolute())
    assert cli("recipes check r.yaml --model other").output == "r.yaml: ok\n"


def test_random_weights_need_only_the_config():
    WEIGHTS.unlink()
    assert cli("recipes check r.yaml --set weights=random").exit_code == 0


def test_it_imports_neither_torch_nor_the_hub_s_client():
    line = "-X importtime -m llmctl recipes check r.yaml fp8.yaml llama-3.1-8b-int4-random.yaml"
    done = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(": ok")) == (0, 3)
    assert not {row.split("|")[-1].strip() for row in done.stderr.splitlines()} & {"torch", "huggingface_hub"}
