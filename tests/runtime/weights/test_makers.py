"""Checkpoints whose tensors the formats' own packages packed. Each test is skipped without its package.

Only compressed-tensors installs beside our dependencies. For the others, see docs/quantization.md.
"""

import importlib
import importlib.util
import sys
import types

import pytest
import torch

from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.models.weights import WeightReader
from tests.engine_cases import tiny_checkpoint
from tests.format_cases import TWIN, our_logits, reference_logits, rewrite, tiny_awq, tiny_gptq
from tests.tiny_models import reference_model

GPTQ_CASES = [(False, True, "llama"), (True, False, "llama"), (False, False, "qwen3_moe")]


@pytest.fixture
def packer(monkeypatch):
    """Imports a module without running its packages' `__init__`, which need an older `transformers`."""

    def load(name, *parents):
        spec = importlib.util.find_spec(parents[0]) or pytest.skip(f"needs {parents[0]}")
        for parent in parents:
            package = types.ModuleType(parent)
            package.__path__ = ["/".join([*spec.submodule_search_locations, *parent.split(".")[1:]])]
            monkeypatch.setitem(sys.modules, parent, package)
        return importlib.import_module(name)

    return load


def module_of(codes, scales, zeros, group_of):
    """The makers' packers take weights that lie on the grid."""
    module = torch.nn.Linear(codes.shape[1], len(codes), bias=False)
    module.weight.data = (codes - zeros[:, group_of]) * scales[:, group_of]
    return module


def assert_loads(folder):
    assert logit_error(our_logits(folder), reference_logits(reference_model(folder / TWIN))) < 1e-5


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_autoawq(family, packer, tmp_path):
    gemm = packer("awq.modules.linear.gemm", "awq", "awq.modules.linear").WQLinear_GEMM

    def pack(codes, scales, zeros, group_of):
        module = module_of(codes, scales, zeros, group_of)
        return gemm.from_linear(module, 4, 32, False, scales.T.float(), zeros.T).state_dict()

    assert_loads(tiny_awq(tmp_path, pack=pack, family=family))


@pytest.mark.parametrize(("desc_act", "sym", "family"), GPTQ_CASES)
def test_autogptq(desc_act, sym, family, packer, tmp_path):
    cuda = packer("auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq", "auto_gptq.nn_modules")

    def pack(codes, scales, zeros, group_of):
        packed = cuda.QuantLinear(4, 32, codes.shape[1], len(codes), False)
        packed.pack(module_of(codes, scales, zeros, group_of), scales.float(), zeros.clone(), group_of.int())
        return packed.state_dict()

    assert_loads(tiny_gptq(tmp_path, desc_act=desc_act, sym=sym, pack=pack, family=family))


@pytest.mark.parametrize("packing", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("desc_act", "sym", "family"), GPTQ_CASES)
def test_gptqmodel(packing, desc_act, sym, family, tmp_path):
    config = pytest.importorskip("gptqmodel").QuantizeConfig(bits=4)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(codes, scales, zeros, group_of):
        zeros[::3, 0] = 0  # The first format borrows for these. The twin is made afterwards.
        packed = TorchLinear(4, 32, sym, desc_act, codes.shape[1], len(codes))
        packed.pack_original(module_of(codes, scales, zeros, group_of), scales.float(), zeros, group_of.int())
        if packing == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict()

    assert_loads(tiny_gptq(tmp_path, packing=packing, desc_act=desc_act, sym=sym, pack=pack, family=family))


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC"])
def test_compressed_tensors(scheme, tmp_path):
    """Their config, their files, and the logits of their simulation."""
    theirs = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = reference_model(tiny_checkpoint(tmp_path / "model")).requires_grad_(False)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    )
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            extremes = (
                module.weight.aminmax(dim=1, keepdim=True) if "DYNAMIC" in scheme else module.weight.aminmax()
            )
            module.weight_scale.data = calculate_qparams(*extremes, module.quantization_scheme.weights)[0]
            if scheme == "FP8":
                module.input_scale.data.fill_(0.05)
    expected = reference_logits(model)
    compressor = theirs.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "out")
    compressor.update_config(tmp_path / "out")
    errors = (our_logits(tmp_path / "out") - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5


@pytest.mark.parametrize(
    "weights",
    [{"group_size": 32}, {"group_size": 32, "symmetric": False}, {"strategy": "channel", "symmetric": False}],
)
def test_compressed_tensors_int4(weights, tmp_path):
    """Their config, their files, and the logits of their simulation. Ranks cut the groups."""
    theirs = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = reference_model(tiny_checkpoint(tmp_path / "model")).requires_grad_(False)
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups={"0": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            extremes = module.weight.unflatten(1, (module.weight_scale.shape[1], -1)).aminmax(dim=2)
            scales, zeros = calculate_qparams(*extremes, module.quantization_scheme.weights)
            module.weight_scale.data = scales
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros
    expected, folder = reference_logits(model), tmp_path / "out"
    compressor = theirs.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert logit_error(our_logits(folder), expected) < 1e-5

    def down(checkpoint):
        reader = WeightReader(checkpoint, torch.float32, torch.device("cpu"))
        return next(iter(reader.model().layers)).feed_forward.down.dense()

    whole = Checkpoint.open(folder)
    assert torch.equal(torch.cat([down(rank) for rank in whole.split(2)], dim=1), down(whole))
    if weights == {"group_size": 32}:  # Older releases may list each input's group, as GPTQ does.
        name, group_of = "model.layers.0.mlp.down_proj", torch.arange(96, dtype=torch.int32) % 3
        scales, before = model.get_submodule(name).weight_scale, down(whole)
        rewrite(folder, lambda tensors: tensors.update({f"{name}.weight_g_idx": group_of}))
        expected = before / scales.repeat_interleave(32, dim=1) * scales[:, group_of]
        torch.testing.assert_close(down(Checkpoint.open(folder)), expected)
