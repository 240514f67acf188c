"""Each format against `transformers` on the same values, whole and in blocks, and what is refused."""

import functools
import json
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl import InputError, load_recipe, quant
from llmctl.bench import baseline
from llmctl.builder.reference import make_probes
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.formats.gptq import ZERO_OFFSETS
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.formats.awq import PLACES
from llmctl.runtime.weights.formats.codes import read_codes
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import setup_for, tiny_int4
from tests.format_cases import (
    TWIN,
    compressed_config,
    declare,
    our_logits,
    pack_gptq,
    reference_logits,
    rewrite,
    round_to_int4,
    tiny_awq,
    tiny_compressed,
    tiny_gptq,
)
from tests.tiny_models import reference_model

CPU, F32 = torch.device("cpu"), torch.float32
INT4 = {
    "awq": tiny_awq,
    "awq of qwen2": partial(tiny_awq, family="qwen2", group_size=16),
    "gptq, desc_act": tiny_gptq,
    "gptq, symmetric, one group": partial(tiny_gptq, group_size=-1, desc_act=False, sym=True),
    "gptq_v2, a short last group": partial(tiny_gptq, group_size=64, packing="gptq_v2", desc_act=False),
}
FP8 = {
    f"{weights}, {inputs}": partial(tiny_compressed, weights=weights, inputs=inputs)
    for weights in ("channel", "tensor")
    for inputs in ("token", "tensor")
}
ALL = {**INT4, **FP8, "modelopt": tiny_int4}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda kind: ALL[kind](tmp_path_factory.mktemp("format")))


@pytest.mark.parametrize("kind", INT4)
def test_int4_gives_the_logits_of_its_values(kind, made):
    assert logit_error(our_logits(made(kind)), reference_logits(reference_model(made(kind) / TWIN))) < 1e-5
    layer = next(iter(WeightReader(Checkpoint.open(made(kind)), F32, CPU).model().layers))
    assert all(
        isinstance(each, Int4Linear)
        for each in (layer.mixer.qkv, layer.mixer.out, *vars(layer.feed_forward).values())
    )


@pytest.mark.parametrize("kind", FP8)
def test_fp8_gives_the_logits_of_its_values_and_rounded_inputs(kind, made):
    def rounded(module, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True) / 448 if kind.endswith("token") else 0.05
        return (inputs[0] / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    model = reference_model(made(kind) / TWIN)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    errors = (our_logits(made(kind)) - reference_logits(model)).norm(dim=1) / reference_logits(model).norm(
        dim=1
    )
    assert errors.median() < 1e-5  # A value half way between two FP8 numbers may go to either.


@pytest.mark.parametrize("kind", ["awq", "gptq, desc_act", "channel, token"])
def test_the_baseline_and_the_probes_have_the_same_model(kind, made):
    loaded = baseline.load_model(Checkpoint.open(made(kind)), F32, CPU).state_dict()
    torch.testing.assert_close(loaded, reference_model(made(kind) / TWIN).state_dict())
    setup = setup_for(made(kind))
    probes = make_probes(setup.checkpoint, F32, setup.limits, False)
    expected = TorchBackend(setup).forward(prompt_state(setup, probes.prompts))
    assert ((probes.logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-5


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(
        lambda ends: slice(*sorted(ends))
    )


@pytest.mark.parametrize("kind", ALL)
@settings(max_examples=20)
@given(rows=spans(64), columns=spans(96))
def test_any_block_is_that_slice_of_the_whole(kind, made, rows, columns):
    checkpoint = Checkpoint.open(made(kind))
    whole, biased = (
        Part.whole("model.layers.1.mlp.down_proj", 64, 96),
        checkpoint.config.layers[1].feed_forward.bias,
    )
    linear, block = (
        read_linear(checkpoint, open_tensors(checkpoint, CPU), "down", [part], F32, biased=biased)
        for part in (whole, whole._replace(rows=rows, columns=columns))
    )
    assert torch.equal(block.dense(), linear.dense()[rows, columns])
    assert torch.equal(block.bias, linear.bias[rows]) if biased and columns.start == 0 else block.bias is None


def test_words_that_the_makers_packed():
    """AutoAWQ 0.2.9's word for the codes 1 to 8, and GPTQModel 7.7's first format for zeros that hold a 0."""

    class Stored:
        def __init__(self, word):
            self.read = lambda *_: torch.tensor([[word]], dtype=torch.uint32).view(torch.int32)

    whole = "", (1, 8), (slice(0, 1), slice(0, 8)), 1
    assert read_codes(Stored(0x86427531), *whole, PLACES).tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]
    zeros = read_codes(Stored(0xE6F6_20F7), *whole, range(8), ZERO_OFFSETS["gptq"])
    assert zeros.tolist() == [[8, 0, 2, 3, 7, 0, 8, 15]]


def test_parts_that_are_not_quantized_alike_run_unquantized(tmp_path, caplog):
    folder = tiny_gptq(tmp_path, skip=("k_proj", "o_proj"))
    name, group_of = "model.layers.0.mlp.up_proj", torch.arange(64) // 32
    codes, scales, zeros = round_to_int4(torch.randn(96, 64) / 8, group_of)
    packed = {
        f"{name}.{key}": each.contiguous() for key, each in pack_gptq(codes, scales, zeros, group_of).items()
    }
    values = (codes - zeros[:, group_of]) * scales[:, group_of]
    rewrite(folder, lambda tensors: tensors.update(packed))
    rewrite(folder / TWIN, lambda tensors: tensors.update({f"{name}.weight": values}))
    assert logit_error(our_logits(folder), reference_logits(reference_model(folder / TWIN))) < 1e-5
    assert caplog.text.count("not quantized alike") == 2


def test_the_cache_scales_of_compressed_tensors_are_used(made, tmp_path):
    folder = shutil.copytree(made("tensor, tensor"), tmp_path / "model")
    declare(
        folder, {**compressed_config("tensor", "tensor"), "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    )
    scales = {"model.layers.0.self_attn.k_scale": 0.5, "model.layers.0.self_attn.v_scale": 0.25}
    rewrite(
        folder, lambda tensors: tensors.update({name: torch.tensor([each]) for name, each in scales.items()})
    )
    attention = next(iter(WeightReader(Checkpoint.open(folder), F32, CPU).model().layers)).mixer.attention
    assert (attention.k_scale, attention.v_scale) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("gptq, desc_act", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own_are_found_and_kept(kind, file, settings, made, tmp_path):
    folder = shutil.copytree(made(kind), tmp_path / "model")
    declare(folder, None)
    (folder / file).write_text(json.dumps(settings))
    copy = quant.quantize(load_recipe(values={"model": folder}), tmp_path / "copy")
    assert torch.equal(our_logits(copy.folder), our_logits(made(kind)))


@pytest.mark.parametrize(("kind", "algo"), [("gptq, desc_act", "int4_awq"), ("channel, token", "fp8")])
def test_random_weights_of_a_quantized_model_have_its_width(kind, algo, made, tmp_path):
    checkpoint = quant.quantize(
        load_recipe(values={"model": made(kind), "weights": "random"}), tmp_path / "out"
    )
    down = next(iter(WeightReader(checkpoint, F32, CPU).model().layers)).feed_forward.down
    assert (checkpoint.algo, isinstance(down, Int4Linear)) == (algo, algo == "int4_awq")
    assert down.dense().std().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    "config",
    [
        {**compressed_config(), "ignore": ["lm_head", "model.layers.0.mlp.down_proj"]},
        {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.mlp"]},
        {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["down_proj"]},
    ],
)
def test_random_weights_leave_out_what_the_config_does(config, tiny_llama, tmp_path):
    declare(folder := shutil.copytree(tiny_llama, tmp_path / "model"), config)
    checkpoint = quant.quantize(load_recipe(values={"model": folder, "weights": "random"}), tmp_path / "out")
    layer = next(iter(WeightReader(checkpoint, F32, CPU).model().layers))
    assert (layer.mixer.out.weight.dtype == F32, layer.feed_forward.down.weight.dtype == F32) == (False, True)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("g_idx", lambda tensor: tensor + 1, "names groups that the checkpoint lacks"),
        ("g_idx", None, "g_idx is missing"),
        ("qweight", torch.Tensor.float, "stored as torch.float32"),
        ("scales", lambda tensor: tensor[:1], r"has shape \(1, 64\)"),
        ("scales", lambda tensor: tensor / 0, "NaN or infinity"),
    ],
)
def test_damage_is_named(name, change, said, made, tmp_path):
    folder, name = (
        shutil.copytree(made("gptq, desc_act"), tmp_path / "model"),
        f"model.layers.0.self_attn.q_proj.{name}",
    )
    rewrite(
        folder, lambda tensors: tensors.update({name: change(tensors[name])}) if change else tensors.pop(name)
    )
    with pytest.raises(InputError, match=said):
        our_logits(folder)


AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}
W4A16 = {"weights": {"type": "int", "num_bits": 4, "strategy": "group"}}
KV_FP8 = {"type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
EXPERTS = "model.layers.0.mlp.experts"


def mixed(algos):
    layers = {module: {"quant_algo": algo} for module, algo in algos.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def with_group(**keys):
    config = compressed_config()
    config["config_groups"]["0"].update(keys)
    return config


REFUSED = [
    ({**AWQ, "version": "gemv"}, "AWQ in the gemv packing"),
    ({**AWQ, "version": "marlin", "zero_point": False}, "AWQ in the marlin packing"),
    ({**AWQ, "backend": "llm-awq"}, "llm-awq"),
    ({**AWQ, "bits": 8}, "AWQ with 8 bits"),
    ({**AWQ, "group_size": 0}, "group_size is 0"),
    ({**GPTQ, "bits": 3}, "GPTQ with 3 bits"),
    ({**GPTQ, "checkpoint_format": "marlin"}, "GPTQ in the marlin format"),
    ({**GPTQ, "pack_dtype": "int16"}, "GPTQ packed into int16"),
    ({**GPTQ, "dynamic": {"+:.*mlp.*": {"bits": 8}}}, "`dynamic` bits"),
    ({**GPTQ, "dynamic": ["mlp"]}, "malformed"),
    (compressed_config("block", "group"), "FP8 per block weights and dynamic FP8 per group inputs"),
    (compressed_config(inputs=None), "unquantized inputs"),
    ({**compressed_config(), "config_groups": {"0": W4A16}}, "in the float-quantized format"),
    (with_group(**W4A16), "INT4 per group weights and"),
    (with_group(weights={"num_bits": 8, "group_size": 32}, input_activations=None), "INT8 per group weights"),
    ({**compressed_config(), "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
    ({**compressed_config(), "kv_cache_scheme": {"type": "int", "num_bits": 8}}, "KV cache in INT8"),
    ({**compressed_config(), "kv_cache_scheme": {**KV_FP8, "symmetric": False}}, "in asymmetric FP8"),
    ({**compressed_config(), "kv_cache_scheme": {**KV_FP8, "strategy": "attn_head"}}, "FP8 per attn_head"),
    ({**compressed_config(), "kv_cache_scheme": {**KV_FP8, "group_size": 16}}, "in FP8 per group"),
    (with_group(targets=["Linear", "Embedding"]), "with a quantized embedding"),
    (with_group(format="pack-quantized"), "in the pack-quantized format"),
    (with_group(weights={**KV_FP8, "scale_dtype": "torch.uint8"}), r"\(uint8 scales\) weights"),
    ({**AWQ, "version": "gemm", "checkpoint_format": "gemv"}, "AWQ in the gemv packing"),
    ({**AWQ, "rotation": "hadamard"}, "AWQ with a rotation"),
    ({**GPTQ, "dynamic": {"+:.*mlp.*": {"adapter": {"rank": 8}}}}, "built-in adapter"),
    ({"load_in_4bit": True}, "with load_in_4bit but no quant_method"),
    ({"bits": 4, "group_size": 64}, "with bits, group_size but no quant_method"),
    ({"quant_method": "modelopt", "quantized_layers": {"x": {}}}, "quantized_layers without a quant_algo"),
    ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ is not supported"),
    ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ is not supported"),
    ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in blocks of 32"),
    ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"}, "KV cache in NVFP4"),
    ({"quant_algo": "FP8_PB_WO", "group_size": 64}, "FP8_PB_WO in blocks of 64"),
    (mixed({}), "needs quantized_layers"),
    (mixed({"lm_head": "MXFP8"}), "lm_head: the weights format MXFP8"),
    (mixed({"model.embed_tokens": "FP8"}), "with a quantized embedding"),
    (mixed({f"{EXPERTS}.0.up_proj": "FP8", f"{EXPERTS}.1.up_proj": "NVFP4"}), "like the other experts"),
    (with_group(weights={**FP4, "group_size": 32}, input_activations=None), "FP4 per tensor_group of 32"),
    (with_group(weights=FP4), "FP4 per tensor_group of 16 weights and dynamic FP8"),
    (with_group(weights=FP4, input_activations=None), "in the float-quantized format"),
    ({"quant_method": "bitsandbytes"}, "'bitsandbytes' checkpoints are not supported"),
]


@pytest.mark.parametrize(("config", "said"), REFUSED)
def test_a_variant_is_refused_by_name(config, said, tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    declare(tmp_path, config)
    with pytest.raises(InputError, match=said) as raised:
        Checkpoint.open(tmp_path)
    assert str(tmp_path) in str(raised.value)


def test_modelopts_file_counts_with_or_without_its_wrapper_unless_it_is_a_leftover(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    declared = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    for content in (declared, {"quantization": declared}):
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(content))
        assert Checkpoint.open(tmp_path).kv_cache == "fp8"
    declare(tmp_path, GPTQ)
    assert (Checkpoint.open(tmp_path).algo, Checkpoint.open(tmp_path).kv_cache) == ("int4_gptq", "none")


def test_an_engine_is_built_and_inspected_without_torch(made, tmp_path):
    script = (
        "import sys\nfrom llmctl.cli import main\n"
        "try:\n    main()\nfinally:\n    assert 'torch' not in sys.modules\n"
    )
    build = [
        "build",
        "--model",
        made("gptq, desc_act"),
        "--backend",
        "torch",
        "--output",
        tmp_path / "engine",
    ]
    for line in (build, ["inspect", tmp_path / "engine", "--json"]):
        done = subprocess.run(
            [sys.executable, "-c", script, *line], capture_output=True, cwd=tmp_path, check=True
        )
    found = json.loads(done.stdout)["quantization"]
    assert (found["algo"], found["group_size"], found["desc_act"]) == ("int4_gptq", 32, True)
