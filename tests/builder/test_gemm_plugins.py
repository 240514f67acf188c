"""`build.plugin_config`: GEMMs that run in our kernels, between the plans."""

import pytest
import torch

from llmctl.builder import build_engine
from llmctl.builder.plugin_choice import PluginChoice
from llmctl.recipes.build_options import PluginConfig
from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.engine.diagnosis import describe_engine
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from llmctl.runtime.weights.linear import Linear
from tests.engine_cases import PROMPTS, recipe_for, setup_for
from tests.lora_cases import assert_same_tokens_as_torch

stand_in = pytest.importorskip("tests.tensorrt_stand_in")


@pytest.mark.parametrize(("gemm", "swiglu"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("family", "fp8"), [("llama", True), ("gemma3_text", False)])
def test_the_logits_stay_the_same(gemm, swiglu, family, fp8, checkpoints, tmp_path, monkeypatch):
    setup = setup_for(checkpoints(family, fp8))
    options = {"gemm_plugin": gemm, "gemm_swiglu_plugin": swiglu}
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=True, **options)
    logits, expected = (each.forward(prompt_state(setup, PROMPTS)) for each in (backend, TorchBackend(setup)))
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-5


def test_adapters_apply_to_them(checkpoints, tmp_path, monkeypatch):
    def make(setup):
        return stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=True, lora=True, gemm_plugin=True)[
            0
        ]

    assert_same_tokens_as_torch(checkpoints("llama", True), make, tmp_path)


def test_auto_chooses_by_target_and_keeps_weights_packed():
    name, weight = "model.layers.0.down", torch.empty(0)
    quantized = Fp8Linear(name, weight), BlockLinear(name, weight, scales=weight)
    kinds = Linear(name, weight), Linear("lm_head", weight), *quantized

    def taken(*targets):
        return [PluginChoice(targets=targets).takes(linear, gated=False) for linear in kinds]

    assert taken("sm90") == [False, True, True, True]
    assert taken("sm89") == taken("sm89", "sm90") == [False, False, False, True]


def test_a_tied_head_shares_the_embedding(checkpoints, tmp_path, monkeypatch):
    setup = setup_for(checkpoints("gemma3_text"))
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, gemm_plugin=True)
    assert backend._gemms["lm_head"].weight is backend.embedding


def test_trtllm_builds_spellings():
    config = PluginConfig(gemm_plugin="disable", gemm_swiglu_plugin="fp8")
    assert (config.gemm_plugin, config.gemm_swiglu_plugin) == (False, True)


def test_inspect_says_who_runs_what(checkpoints, tmp_path):
    source = checkpoints("llama", True)
    build = {"targets": ["h100"], "plugin_config": {"gemm_plugin": False}, "max_num_tokens": 4096}
    engine = build_engine(recipe_for(source, build), source, tmp_path / "engine")
    assert describe_engine(engine.folder)["operations"] == {
        "tensorrt": ["embedding", "norms", "qkv GEMM", "out GEMM", "down GEMM", "lm_head GEMM"],
        "plugins": ["paged_attention", "gate_up GEMM"],
    }
    program = Program.read(engine.folder)
    assert (program.max_rows, program.max_sampled_rows) == (4096 + 8, 512 + 8)
    with pytest.raises(InputError, match="plugin_config is fixed when an engine is built"):
        engine.within_limits(recipe_for(source, {"plugin_config": {"gemm_plugin": True}}))


def test_full_tensorrt_refuses_them(checkpoints, pretend, tmp_path):
    pretend("sm89", tensorrt="10.16")
    recipe = recipe_for(checkpoints(), {"library": "tensorrt", "plugin_config": {"gemm_plugin": True}})
    with pytest.raises(InputError, match=r"build\.plugin_config"):
        build_engine(recipe, checkpoints(), tmp_path / "engine")
