"""Each format as ONNX: run by ONNX Runtime, and compiled by TensorRT."""

from functools import partial

import pytest
import torch

from llmctl.builder.compiler import Compiler, Range
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.batch import prompt_state
from tests.engine_cases import setup_for, tiny_int4
from tests.format_cases import tiny_awq, tiny_compressed, tiny_gptq

pytest.importorskip("tensorrt_rtx")
stand_in = pytest.importorskip("tests.tensorrt_stand_in")


@pytest.mark.parametrize(
    ("make", "dtype", "limit"),
    [
        (tiny_int4, torch.float32, 1e-5),
        (tiny_int4, torch.bfloat16, 0.04),
        (tiny_awq, torch.float16, 0.005),
        (tiny_gptq, torch.float32, 1e-5),
        (partial(tiny_gptq, group_size=-1, desc_act=False), torch.float32, 1e-5),
        (tiny_compressed, torch.float32, 1e-5),
        (tiny_compressed, torch.bfloat16, 0.15),
        (partial(tiny_compressed, inputs="tensor"), torch.float32, 1e-5),
    ],
)
def test_segments_give_the_torch_back_ends_logits_and_compile(make, dtype, limit, tmp_path, monkeypatch):
    setup = setup_for(make(tmp_path / "model"), dtype)
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch)
    prompts = [list(range(start, start + 6)) for start in range(1, 240, 50)]
    logits, expected = (
        each.forward(prompt_state(setup, prompts)).float() for each in (backend, TorchBackend(setup))
    )
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < limit
    graph = stand_in.record_segments(setup)[0][1]
    Compiler("tensorrt-rtx", ["sm89", "sm120"]).compile(
        graph, [{"tokens": Range(1, 16, 128)}], tmp_path / "plan"
    )
    assert (tmp_path / "plan").stat().st_size


def test_a_plan_holds_int4_weights_packed(tmp_path):
    setup = setup_for(
        tiny_awq(tmp_path / "model", 128, hidden_size=512, head_dim=64, intermediate_size=2048), torch.float16
    )
    graph = stand_in.record_segments(setup)[0][1]
    Compiler("tensorrt-rtx", ["sm86"]).compile(graph, [{"tokens": Range(1, 16, 128)}], tmp_path / "plan")
    assert 0.5 < (tmp_path / "plan").stat().st_size / (setup.checkpoint.config.block_parameters / 2) < 1
