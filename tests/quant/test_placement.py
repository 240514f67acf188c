"""Calibrating a model that does not fit its device. On a CPU, the other layers lie on the disk."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from llmctl import InputError, load_recipe, quant
from llmctl.quant import calibration, modelopt_steps, placement
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.checkpoint.config import ModelConfig
from tests.expert_models import tiny_experts
from tests.hybrid_models import tiny_hybrid
from tests.tiny_models import save_tiny_model

LAYERS = {"num_hidden_layers": 4}
MODELS = {
    "llama": partial(save_tiny_model, tie_word_embeddings=True, **LAYERS),
    "hybrid": partial(tiny_hybrid, moe=True),
    **{name: partial(tiny_experts, name=name, **LAYERS) for name in ("qwen3_moe", "mixtral", "granitemoe")},
    "gpt_oss": partial(tiny_experts, name="gpt_oss"),
}


def recipe_for(model, **wanted):
    wanted = {
        "kv_cache": "fp8",
        "calibration": {"dataset": "self", "samples": 2, "max_seq_len": 12},
        **wanted,
    }
    return load_recipe(values={"model": model, "quantization": wanted})


def make_small(monkeypatch, folder, share):
    """The device holds this share of the model. Returns a list that gets the device map."""
    size, maps = placement.parameter_count(ModelConfig.from_folder(folder)) * 4, []

    def load_model(*arguments, load=modelopt_steps.load_model):
        maps.append((model := load(*arguments)).hf_device_map)
        return model

    monkeypatch.setattr(placement, "free_bytes", lambda device: share * size)
    monkeypatch.setattr(calibration, "working_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(modelopt_steps, "load_model", load_model)
    return maps


def tensors_of(checkpoint):
    stored = {name: each for file in checkpoint.weight_files() for name, each in load_file(file).items()}
    return {name: each.float() for name, each in stored.items()}


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("granitemoe", {}),
        *(pytest.param(name, {}, marks=pytest.mark.heavy) for name in MODELS if name != "granitemoe"),
        pytest.param("qwen3_moe", {"granularity": "channel"}, marks=pytest.mark.heavy),
    ],
)
def test_a_spread_model_gives_the_same_checkpoint(name, wanted, tmp_path, monkeypatch):
    source = MODELS[name](tmp_path / "model")
    whole = quant.quantize(recipe_for(source, **wanted), tmp_path / "whole")
    maps = make_small(monkeypatch, source, 0.9)
    spread = quant.quantize(recipe_for(source, **wanted), tmp_path / "spread")
    assert {*maps[0].values()} == {"cpu", "disk"}
    torch.testing.assert_close(tensors_of(spread), tensors_of(whole), rtol=1e-5, atol=0)
    assert not [path for path in spread.folder.iterdir() if path.is_dir()]
    found, expected = (CalibrationRecord.read(each.folder) for each in (spread, whole))
    assert found.perplexity_after == pytest.approx(expected.perplexity_after, rel=3e-3)
    assert found.unseen_experts == expected.unseen_experts


@pytest.mark.parametrize(
    ("algo", "share", "said"),
    [
        ("fp8", 0.1, "ran out of memory holding the model"),
        ("int4_awq", 0.9, "needs the whole model in memory"),
    ],
)
def test_what_no_placement_helps_is_refused(algo, share, said, tmp_path, monkeypatch):
    make_small(monkeypatch, source := MODELS["llama"](tmp_path / "model"), share)
    with pytest.raises(InputError, match=said):
        quant.quantize(recipe_for(source, algo=algo), tmp_path / "out")
