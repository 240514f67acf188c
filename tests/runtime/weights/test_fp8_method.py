"""`quant_method: fp8`, on tensors that the code of `transformers` quantized."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.fp8 import FP8
from tests.engine_cases import setup_for
from tests.expert_models import rewrite, tiny_experts, tiny_fp8
from tests.runtime.helpers import random_prompts

PROMPTS = random_prompts([4] * 8)


def rounded(x, scheme, group):
    groups = x.unflatten(-1, (-1, group))
    scales = 0.05 if scheme == "static" else groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(-2)


def simulated_logits(folder, scheme, by_token, monkeypatch):
    """`transformers` on the weights that the codes stand for, with each quantized GEMM's input rounded."""
    tensors, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, codes = tensors.pop(name), tensors[name.removesuffix("_scale_inv")]
        block = torch.ones(codes.shape[0] // scales.shape[0], codes.shape[1] // scales.shape[1])
        tensors[name.removesuffix("_scale_inv")] = codes.float() * scales.kron(block)
    del config.quantization_config
    model = AutoModelForCausalLM._model_mapping[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, experts_implementation="eager"
    )

    def linear(x, weight, bias=None, original=F.linear):
        dense = isinstance(weight, torch.nn.Parameter)  # An expert's is a slice of one.
        quantized = len(weight) % 128 == 0  # All but the router and the head.
        return original(
            rounded(x, scheme, x.shape[-1] if by_token and dense else 128) if quantized else x, weight, bias
        )

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(F, "linear", linear)
        return model(torch.tensor(PROMPTS)).logits.flatten(0, 1)


def logits_of(folder):
    setup = setup_for(folder)
    return TorchBackend(setup).forward(prompt_state(setup, PROMPTS))


@pytest.mark.parametrize(("block", "scheme"), [((128, 128), "dynamic"), (None, "dynamic"), (None, "static")])
def test_dense_layers_and_experts_match_a_simulation(block, scheme, tmp_path, monkeypatch):
    folder = tiny_fp8(tmp_path, block, scheme)
    expected = simulated_logits(folder, scheme, block is None, monkeypatch)
    errors = (logits_of(folder) - expected).norm(dim=1) / expected.norm(dim=1)
    # A value half way between two FP8 numbers may go to either, which moves the rest of its sequence.
    assert errors.median() < 1e-5
    assert errors.max() < 0.2


def test_autofp8s_names_mean_the_same(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("_scale_inv", "_scale").replace("activation_", "input_")] = tensors.pop(name)

    expected = logits_of(tiny_fp8(tmp_path, None, "static"))
    assert torch.equal(logits_of(rewrite(tmp_path, rename)), expected)


def test_weights_stay_fp8_and_any_rows_of_them_keep_their_scales(tmp_path):
    reader = WeightReader(Checkpoint.open(tiny_fp8(tmp_path)), torch.bfloat16, torch.device("cpu"))
    qkv = next(iter(reader.model().layers)).mixer.qkv
    assert qkv.weight.dtype == reader.plugin_weights()["experts.0.down.weight"].dtype == FP8
    assert torch.equal(qkv.rows(slice(100, 400)).rows(slice(20, 200)).dense(), qkv.dense()[120:300])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"weight_block_size": [64, 64]}, r"the weight_block_size \[64, 64\]"),
        ({"weight_block_size": [128, 128], "activation_scheme": "static"}, "blocks and static activations"),
        ({"activation_scheme": "none"}, "the activation_scheme 'none'"),
        ({"fmt": "e5m2"}, "the fmt 'e5m2'"),
        ({"scale_fmt": "ue8m0"}, "the scale_fmt 'ue8m0'"),
        ({"expert_dtype": "fp4"}, "the expert_dtype 'fp4'"),
    ],
)
def test_other_variants_are_refused_from_the_config(keys, message, tmp_path):
    rewrite(tiny_experts(tmp_path, "qwen3_moe"), quantization_config={"quant_method": "fp8", **keys})
    with pytest.raises(InputError, match=f"quant_method fp8 with {message} is not supported"):
        Checkpoint.open(tmp_path)


def test_a_layers_experts_must_be_quantized_alike(tmp_path):
    def widen_one(tensors, name="model.layers.0.mlp.experts.2.down_proj.weight"):
        tensors[name] = tensors[name].float()
        del tensors[f"{name}_scale_inv"]

    with pytest.raises(InputError, match=r"experts\.2\.down_proj is not quantized like the first expert"):
        logits_of(rewrite(tiny_fp8(tmp_path), widen_one))
