"""Each plan against its own references, with ONNX Runtime standing in for TensorRT."""

import random
from functools import partial

import pytest
import torch

from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.warm_up import Distance
from tests.engine_cases import setup_for, tiny_checkpoint, tiny_int4
from tests.expert_models import tiny_experts, tiny_mxfp4
from tests.format_cases import tiny_awq, tiny_compressed
from tests.hybrid_models import tiny_hybrid

stand_in = pytest.importorskip("tests.tensorrt_stand_in")

FP8 = partial(tiny_checkpoint, fp8=True)
PLUGINS = {"gemm_plugin": True, "gemm_swiglu_plugin": True}


def test_32_doubled_scales_are_caught_in_the_plan_that_holds_them(tmp_path, monkeypatch):
    setup = setup_for(FP8(tmp_path / "model", num_hidden_layers=8), torch.float16)
    graphs, steps, checks = stand_in.checked_segments(setup)
    plans = [step for step in steps if step.kind == "plan"]
    scales = [
        (graph, step, node.input[1])
        for graph, step in zip(graphs, plans, strict=True)
        for node in graph.nodes
        if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    ]
    for graph, step, name in random.Random(0).sample(scales, 32):
        graph.weights[name] *= 2
        found = stand_in.farthest(setup, tmp_path, monkeypatch, [graph], [step], checks)
        graph.weights[name] /= 2
        assert (found.passes, found.plan) == (False, step.plan)


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (partial(FP8, family="llama"), torch.bfloat16, {}),
        (partial(FP8, family="llama"), torch.float16, PLUGINS),
        (partial(FP8, family="qwen2"), torch.float16, {"lora": True}),
        (partial(FP8, family="gemma3_text"), torch.float16, {}),
        (partial(tiny_checkpoint, family="qwen3"), torch.bfloat16, {}),
        (partial(tiny_checkpoint, family="mistral"), torch.float32, {}),
        (tiny_int4, torch.float16, {}),
        (tiny_awq, torch.float16, {}),
        (tiny_compressed, torch.float16, {}),
        (partial(tiny_experts, name="granitemoe"), torch.float16, {}),
        (tiny_mxfp4, torch.float16, {}),
        (partial(tiny_experts, name="gemma4-moe"), torch.float16, {**PLUGINS, "lora": True}),
        (partial(tiny_hybrid, moe=True), torch.float16, {}),
    ],
)
def test_correct_plans_stay_well_within_tight_bounds(make, dtype, options, tmp_path, monkeypatch):
    setup = setup_for(make(tmp_path / "model"), dtype)
    graphs, steps, checks = stand_in.checked_segments(setup, **options)
    found = stand_in.farthest(setup, tmp_path, monkeypatch, graphs, steps, checks)
    assert found.share_of_tolerance < 0.7, found
    assert max(checks.tolerances.values()) < 0.12


@pytest.mark.parametrize("fault", [lambda rows: rows.mul_(1.5), lambda rows: rows.fill_(torch.nan)])
def test_a_fault_in_one_tile_of_one_size_is_found(fault, checkpoints, tmp_path, monkeypatch):
    setup, run = setup_for(checkpoints("llama", True)), Plans.run

    def miscompiled(self, plan, inputs, outputs):
        run(self, plan, inputs, outputs)
        if plan == "segment_001.plan" and len(y := next(iter(outputs.values()))) == 128:
            fault(y[-8:])

    monkeypatch.setattr(Plans, "run", miscompiled)
    found = stand_in.farthest(setup, tmp_path, monkeypatch, *stand_in.checked_segments(setup))
    assert not found.passes
    assert str(found).startswith("segment_001.plan at 128 rows")


def test_an_exact_plan_can_be_described():
    assert "is 0.0% from its reference, where up to 1.0%" in str(Distance("a.plan", 1, 0.0, 0.01))
