"""What is particular to gpt-oss. test_experts.py compares its tokens with those of `transformers`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llmctl import InputError, load_recipe, quant
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.weights.interleaved_experts import InterleavedExpertReader
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import PROMPTS
from tests.expert_models import rewrite, tiny_experts, tiny_mxfp4
from tests.runtime.helpers import start
from tests.runtime.models.test_experts import logits_of
from tests.tiny_models import reference_model, save_tiny_model

EXPERTS = "model.layers.1.mlp.experts"


def reader_of(checkpoint):
    tensors = open_tensors(checkpoint, torch.device("cpu"))
    return InterleavedExpertReader(checkpoint, tensors, 1, torch.float32)


@pytest.mark.parametrize("ranks", [1, 4])
def test_mxfp4_stays_packed_and_stands_for_what_transformers_dequantizes(ranks, tmp_path):
    def spread(tensors):
        tensors[f"{EXPERTS}.down_proj_scales"].random_(80, 170)

    stored = load_file(rewrite(tiny_mxfp4(tmp_path), spread) / "model.safetensors")
    gate_up, down = (
        convert_moe_packed_tensors(*(stored[f"{EXPERTS}.{gemm}_{kind}"] for kind in ("blocks", "scales")))
        for gemm in ("gate_up_proj", "down_proj")
    )
    done = 0
    for reader in map(reader_of, Checkpoint.open(tmp_path).split(ranks)):
        first, second = reader.gate_up(), reader.down()
        own = slice(done, done := done + first.weight.shape[2])
        assert first.weight.dtype == second.weight.dtype == torch.int16
        for expert in range(6):
            gate, up = first.dense(expert)[:, :64].chunk(2)
            assert torch.equal(gate, gate_up[expert].T[0::2][own].float())
            assert torch.equal(up, gate_up[expert].T[1::2][own].float())
            assert torch.equal(second.dense(expert)[:, : len(gate)], down[expert, own].T.float())
    assert done == 704


def test_swiglu_limit_is_applied(tmp_path):
    model = reference_model(tiny_experts(tmp_path, "gpt_oss", swiglu_limit=0.5))
    for layer in model.model.layers:
        layer.mlp.experts.limit = 0.5  # Older releases of `transformers` don't read the key.
    expected = model(torch.tensor(PROMPTS[:1])).logits[0]
    torch.testing.assert_close(logits_of(tmp_path)[:7], expected, atol=1e-4, rtol=0)


def test_the_shipped_shape_means_what_it_means_to_transformers():
    config = ModelConfig.from_folder(SHIPPED / "gpt-oss-20b")
    assert config == ModelConfig.from_dict(AutoConfig.from_pretrained(SHIPPED / "gpt-oss-20b").to_dict())
    assert [layer.mixer.window for layer in config.layers] == [128, 0] * 12
    assert config.block_parameters + 2 * 201_088 * 2880 == pytest.approx(20.91e9, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (None, {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0, but llmctl runs only 1.702"),
        (None, {"swiglu_limit": 0}, "swiglu_limit must be a positive number"),
        (None, {"quantization_config": None}, "is in MXFP4, but config.json has no quantization_config"),
        (None, {"quantization_config": {"quant_method": "awq"}}, "int4_awq is not supported for gpt-oss"),
        (lambda tensors: tensors[f"{EXPERTS}.down_proj_scales"][2, 3].fill_(255), {}, "scales holds NaN"),
        (lambda tensors: tensors.pop(f"{EXPERTS}.down_proj_bias"), {}, "down_proj_bias is missing"),
        (lambda tensors: tensors.pop("model.layers.0.self_attn.sinks"), {}, "sinks is missing"),
        (lambda tensors: tensors.update({f"{EXPERTS}.0.w1.weight": torch.ones(1)}), {}, "has no place"),
    ],
)
def test_what_cannot_run_is_refused(change, config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        start(rewrite(tiny_mxfp4(tmp_path), change, **config))


def test_mxfp4_is_refused_in_other_families(tmp_path):
    for folder in (save_tiny_model(tmp_path / "dense"), tiny_experts(tmp_path / "sparse", "mixtral")):
        with pytest.raises(InputError, match=r"mxfp4 is (not supported|supported only) for"):
            Checkpoint.open(rewrite(folder, quantization_config={"quant_method": "mxfp4"}))


def test_finer_fp8_is_refused_before_any_work(tmp_path):
    values = {"model": tiny_experts(tmp_path / "in", "gpt_oss"), "quantization": {"granularity": "channel"}}
    with pytest.raises(InputError, match="can't scale gpt-oss's experts by channel; use granularity: tensor"):
        quant.quantize(load_recipe(values=values), tmp_path / "out")
