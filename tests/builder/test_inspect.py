import json
import subprocess
import sys

import pytest

from llmctl.cli.engines import doctor, inspect
from llmctl.runtime.engine.diagnosis import describe_machine

pytest.importorskip("tensorrt_rtx")


def test_inspect_says_what_an_engine_is_and_whether_it_runs_here(engine, pretend, capsys):
    pretend("sm120")
    inspect(engine.folder, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["quantization"] == {
        "method": "modelopt",
        "algo": "fp8",
        "granularity": "tensor",
        "kv_cache": "fp8",
    }
    assert (report["plans"]["count"], report["plans"]["targets"]) == (3, ["sm89"])
    assert "for sm89" in report["here"]["tensorrt"]
    assert "(sm120)" in report["here"]["tensorrt"]
    inspect(engine.folder)
    assert "LlamaForCausalLM" in capsys.readouterr().out


def test_inspect_exits_with_2_and_names_the_file(engine):
    (engine.folder / "plans" / "segment_002.plan").unlink()
    command = [sys.executable, "-c", "from llmctl.cli import main; main()", "inspect", engine.folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "segment_002.plan is missing" in result.stderr


@pytest.mark.parametrize(
    ("gpu", "lacking"),
    [
        ("sm89", set()),
        ("sm86", {"run FP8 on the GPU"}),
        ("sm90", {"run tensorrt under auto"}),
        (
            None,
            {
                "run torch on the GPU",
                "run FP8 on the GPU",
                "run tensorrt when asked",
                "run tensorrt under auto",
            },
        ),
    ],
)
def test_doctor_says_what_will_work(gpu, lacking, pretend, monkeypatch):
    pretend(gpu, datasets="4", triton="3.6", nvidia_modelopt="0.49")
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu is not None)
    assert {task for task, answer in describe_machine()["works"].items() if not answer["ok"]} == lacking


def test_doctor_notices_a_torch_without_cuda(pretend, monkeypatch, capsys):
    pretend("sm89")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    doctor()
    assert "install a build for CUDA 13.0" in " ".join(capsys.readouterr().out.split())
