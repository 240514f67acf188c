"""NVFP4, MIXED_PRECISION and four-bit experts, from their makers' tensors to logits."""

import json
import shutil
from contextlib import closing
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

from llmctl import InputError, load_recipe, quant
from llmctl.api.compat.quantization import quant_algo_of
from llmctl.api.pipeline import find_source
from llmctl.builder import build_engine
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.parallel.spawn import spawn
from llmctl.runtime.weights.experts import Encoding
from llmctl.runtime.weights.fp8 import quantize
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import BUILD, PROMPTS, tiny_checkpoint
from tests.expert_models import rewrite, tiny_experts
from tests.format_cases import (
    TWIN,
    median_error,
    our_logits,
    plan_logits,
    reference_logits,
    tiny_awq,
    tiny_gptq,
)
from tests.four_bit_cases import compressed_export, modelopt_export
from tests.hybrid_models import tiny_hybrid
from tests.runtime.helpers import generate, tokens_of
from tests.tiny_models import reference_model

CPU, F32 = torch.device("cpu"), torch.float32
SMALL = {"num_experts": 4, "moe_intermediate_size": 64}
SOURCES = {
    "llama": tiny_checkpoint,
    "qwen": partial(tiny_experts, name="qwen3_moe", mlp_only_layers=[1], **SMALL),
    "mixtral": partial(
        tiny_experts, name="mixtral", shard_size="1GB", num_local_experts=4, intermediate_size=192
    ),
    "gemma": partial(tiny_experts, name="gemma4-moe", shard_size="1GB", moe_intermediate_size=64),
    "hybrid": partial(tiny_hybrid, moe=True, shared_expert_intermediate_size=64, **SMALL),
}
MIXERS = ("*self_attn.?_proj", "*in_proj_qkv", "*in_proj_z", "*out_proj")
W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64, "symmetric": False}}
EXPORTS = {
    "nvfp4 dense": ("llama", partial(modelopt_export, preset="W4A16_NVFP4_CFG")),
    "nvfp4": ("qwen", partial(modelopt_export, preset="NVFP4_DEFAULT_CFG")),
    "mixed": ("hybrid", partial(modelopt_export, preset="W4A16_NVFP4_CFG", fp8=MIXERS, head=True)),
    "gemma": ("gemma", partial(modelopt_export, preset="NVFP4_DEFAULT_CFG")),
    "compressed nvfp4": ("qwen", partial(compressed_export, group={"NVFP4": ["Linear"]})),
    "compressed int4": ("mixtral", partial(compressed_export, group={"0": W4A16})),
}
PACKED = {
    "awq": partial(tiny_awq, family="mixtral", num_local_experts=4, intermediate_size=64),
    "gptq": partial(tiny_gptq, family="qwen3_moe", desc_act=False, **SMALL),
    "gptq channel": partial(tiny_gptq, family="qwen3_moe", group_size=-1, **SMALL),
}
KINDS = [*EXPORTS, *PACKED]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp("four-bits")
        if kind in PACKED:
            return PACKED[kind](folder)
        source, export = EXPORTS[kind]
        return export(folder / "out", SOURCES[source](folder / "source"))

    return make


def twin_of(folder):
    """With the inputs of FP8 projections rounded."""
    model, stored = reference_model(folder / TWIN), load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if f"{name}.input_scale" in stored and f"{name}.weight_scale_2" not in stored:
            scale = stored[f"{name}.input_scale"].item()
            module.register_forward_pre_hook(lambda _, x, scale=scale: quantize(x[0], scale).float() * scale)
    return model


def experts_of(checkpoint):
    reader = WeightReader(checkpoint, F32, CPU)
    block = next(iter(reader.model().layers)).feed_forward
    plugin, weights = getattr(block, "routed", block).experts, reader.plugin_weights_of(0)
    return plugin.weights(*(weights[name] for name in plugin.state))[2:]


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_those_of_the_makers_weights(kind, made):
    assert median_error(our_logits(made(kind)), reference_logits(twin_of(made(kind)))) < 1e-5


@pytest.mark.parametrize("kind", ["nvfp4 dense", "mixed", "awq"])
def test_plans_give_the_same_logits(kind, made, tmp_path, monkeypatch):
    assert median_error(plan_logits(made(kind), tmp_path, monkeypatch), our_logits(made(kind))) < 1e-5


@pytest.mark.parametrize("kind", KINDS[1:])
def test_experts_stay_packed_and_two_ranks_hold_their_halves(kind, made):
    checkpoint = Checkpoint.open(made(kind))
    (gate_up, down), ranks = experts_of(checkpoint), [experts_of(rank) for rank in checkpoint.split(2)]
    assert down.encoding == (Encoding.INT4 if "int4" in checkpoint.algo else Encoding.NVFP4)
    assert down.weight.dtype == torch.int16
    half = gate_up.weight.shape[2] // 2
    assert torch.equal(
        torch.cat([each.dense(3)[:, :half] for _, each in ranks], 1), down.dense(3)[:, : 2 * half]
    )
    halves = [each.dense(3).unflatten(0, (2, half)) for each, _ in ranks]
    assert torch.equal(torch.cat(halves, dim=1).flatten(0, 1), gate_up.dense(3))


def test_a_rank_reads_its_block_of_nvfp4_and_may_not_cut_a_group(made):
    checkpoint, whole = (
        Checkpoint.open(made("nvfp4 dense")),
        Part.whole("model.layers.1.mlp.down_proj", 64, 96),
    )

    def read(part):
        return read_linear(checkpoint, open_tensors(checkpoint, CPU), "", [part], F32, biased=False)

    block = read(whole._replace(rows=slice(7, 40), columns=slice(48, 96)))
    assert torch.equal(block.dense(), read(whole).dense()[7:40, 48:])
    assert torch.equal(block.rows(slice(3, 9)).dense(), block.dense()[3:9])
    with pytest.raises(InputError, match="groups of 16, which don't divide a rank's 24 inputs"):
        read(whole._replace(columns=slice(24, 48)))
    with pytest.raises(InputError, match="no multiple of 32"):
        experts_of(Checkpoint.open(made("compressed int4")).for_rank(1, 4))


@pytest.mark.parametrize("kind", KINDS[1:-1])
def test_random_weights_take_the_checkpoints_types(kind, made, tmp_path):
    real = Checkpoint.open(made(kind))
    random = quant.quantize(load_recipe(values={"model": real.folder, "weights": "random"}), tmp_path / "out")
    types = {real.folder: [], random.folder: []}
    for each in (real, random):
        note = types[each.folder].append
        list(
            WeightReader(each, F32, CPU, lambda linear, note=note: note(type(linear)) or linear)
            .model()
            .layers
        )
    assert types[random.folder] == types[real.folder]
    if kind == "mixed":
        assert (random.algo, {*types[random.folder]}) == ("fp8+nvfp4", {Linear, Fp8Linear, Nvfp4Linear})
        assert types[random.folder][0] is Nvfp4Linear  # The head.
    gate_up, _ = experts_of(random)
    assert gate_up.encoding == experts_of(real)[0].encoding
    assert gate_up.dense(0)[:, :64].std().item() == pytest.approx(0.02, rel=0.15)
    assert our_logits(random.folder).isfinite().all()


def test_modules_are_listed_under_a_wrappers_names_and_must_all_be_listed(made, tmp_path):
    folder = shutil.copytree(made("mixed"), tmp_path / "model")
    file = folder / "hf_quant_config.json"
    config = json.loads(file.read_text().replace('"model.layers', '"model.language_model.layers'))
    layers = config["quantization"]["quantized_layers"]
    layers["model.visual.blocks.0.mlp"] = {"quant_algo": "W4A16_AWQ"}
    file.write_text(json.dumps(config))
    assert Checkpoint.open(folder).algo == "fp8+nvfp4"
    assert quant_algo_of(Checkpoint.open(folder)) == "MIXED_PRECISION"
    assert torch.equal(our_logits(folder), our_logits(made("mixed")))
    del layers["lm_head"]
    file.write_text(json.dumps(config))
    with pytest.raises(InputError, match="lm_head has a weight_scale, but quantized_layers does not say"):
        our_logits(folder)


def test_smoothed_or_reordered_experts_are_refused_by_their_config(made, tmp_path):
    shutil.copy(made("awq") / "config.json", tmp_path)
    reordered = {"0": {**W4A16, "weights": {**W4A16["weights"], "actorder": "group"}}}
    compressed = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": reordered,
    }
    for config, said in [({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"), (compressed, "actorder: group")]:
        with pytest.raises(InputError, match=f"experts in .*{said} are not supported"):
            Checkpoint.open(rewrite(tmp_path, quantization_config=config))


@pytest.mark.parametrize(
    ("kind", "wanted", "ranks", "said"),
    [
        (
            "nvfp4 dense",
            None,
            4,
            "24 channels of model.layers.0.mlp.down_proj, .* multiple of 16; .* are 1, 2$",
        ),
        ("awq", None, 4, "16 channels of model.layers.0.block_sparse_moe.experts, .* of 32; .* are 1, 2$"),
        (
            "nvfp4 dense",
            {"granularity": "block"},
            2,
            "32 channels of model.layers.0.self_attn.q_proj, .* are 1$",
        ),
    ],
)
def test_ranks_that_would_cut_a_group_are_refused_by_the_config(kind, wanted, ranks, said, made, tmp_path):
    shutil.copy((made(kind) / TWIN if wanted else made(kind)) / "config.json", tmp_path)
    values = {"model": tmp_path, "quantization": wanted, "build.tensor_parallel_size": ranks}
    with pytest.raises(InputError, match=said):
        find_source(load_recipe(values=values))


@pytest.mark.heavy
def test_engines_have_plans_and_two_ranks_give_the_tokens_of_one(made, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    kinds = ("mixed", "gemma", "compressed int4", "gptq")
    for kind in kinds:  # First, since inside a process group ModelOpt would wait for the other rank.
        made(kind)
    with closing(spawn(2)) as ranks:
        for kind in kinds:
            values = {"model": made(kind), "dtype": "float32", "build": {**BUILD, "targets": ["sm90"]}}
            engine, tokens = build_engine(load_recipe(values=values), made(kind), tmp_path / kind), []
            assert engine.manifest.plans
            for size, team in ((1, None), (2, ranks)):
                recipe = load_recipe(
                    engine.recipe, values={"backend": "torch", "build.tensor_parallel_size": size}
                )
                with closing(engine.start(recipe, team)) as executor:
                    tokens.append(tokens_of(generate(executor, PROMPTS, max_tokens=6)))
            assert tokens[0] == tokens[1], kind
