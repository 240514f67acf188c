"""`exclude_modules`, and FP8 by channel and in blocks."""

import pytest
import torch

from llmctl import InputError, load_recipe, quant
from llmctl.quant.modelopt_steps import simulation
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding
from llmctl.runtime.weights.fp8_groups import IN_GROUPS
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from tests.expert_models import WIDE, tiny_experts
from tests.format_cases import median_error, our_logits, plan_logits, reference_logits

CPU = torch.device("cpu")
OTHERS = ("qwen3_moe", "mixtral", "gemma4-moe", "gpt_oss")


def recipe_for(model, weights="pretrained", **wanted):
    wanted = {"calibration": {"dataset": "self", "samples": 2, "max_seq_len": 16}, **wanted}
    return load_recipe(values={"model": model, "weights": weights, "quantization": wanted})


def layers_of(checkpoint):
    return list(WeightReader(checkpoint, torch.float32, CPU).model().layers)


def types_of(layer):
    return [type(each) for each in (layer.mixer.qkv, layer.mixer.out, *vars(layer.feed_forward).values())]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny_experts(tmp_path_factory.mktemp("wide"), "qwen3_moe", **WIDE)


@pytest.mark.parametrize("weights", ["pretrained", "random"])
@pytest.mark.parametrize(("algo", "kind"), [("fp8", Fp8Linear), ("int4_awq", Int4Linear)])
def test_excluded_modules_stay_in_16_bits(algo, kind, weights, tiny_llama, tmp_path, monkeypatch):
    patterns = ["model.layers.0.self_attn", "*.0.mlp.down_proj", "*.1.mlp.[gu]*", "lm_head"]
    recipe = recipe_for(tiny_llama, weights, algo=algo, kv_cache="fp8", exclude_modules=patterns)
    checkpoint = quant.quantize(recipe, tmp_path / "out")
    first, second = layers_of(checkpoint)
    assert types_of(first) == [Linear, Linear, kind, Linear]
    assert types_of(second) == [kind, kind, Linear, kind]
    assert first.mixer.attention.k_scale != 1  # The KV cache is one for all layers.
    logits = our_logits(checkpoint.folder)
    assert median_error(plan_logits(checkpoint.folder, tmp_path, monkeypatch), logits) < 1e-5
    if weights == "pretrained" and algo == "fp8":
        simulated = simulation(tiny_llama, checkpoint.folder, wanted=recipe.quantization)
        assert median_error(logits, reference_logits(simulated)) < 1e-4
    elif weights == "pretrained":
        assert median_error(logits, our_logits(tiny_llama)) < 0.3


@pytest.mark.parametrize("weights", ["pretrained", "random"])
@pytest.mark.parametrize(
    "name", ["granitemoe", *(pytest.param(name, marks=pytest.mark.heavy) for name in OTHERS)]
)
def test_a_layers_experts_can_be_excluded(name, weights, tmp_path):
    source = tiny_experts(tmp_path / "model", name)
    recipe = recipe_for(source, weights, exclude_modules=["model.layers.1.*experts"])
    layers = layers_of(checkpoint := quant.quantize(recipe, tmp_path / "out"))
    assert [layer.feed_forward.experts.encoding for layer in layers[:2]] == [Encoding.FP8, Encoding.PLAIN]
    assert type(layers[1].mixer.qkv) is Fp8Linear
    if weights == "pretrained":
        simulated = simulation(source, checkpoint.folder, wanted=recipe.quantization)
        assert median_error(our_logits(checkpoint.folder), reference_logits(simulated)) < 1e-4


@pytest.mark.parametrize("weights", ["pretrained", "random"])
@pytest.mark.parametrize(
    ("granularity", "kind", "encoding"),
    [("channel", ChannelLinear, Encoding.FP8_DYNAMIC), ("block", BlockLinear, Encoding.FP8_BLOCKS)],
)
def test_finer_scales_round_the_weights_as_modelopt_does(
    granularity, kind, encoding, weights, wide, tmp_path
):
    recipe = recipe_for(wide, weights, granularity=granularity)
    checkpoint = quant.quantize(recipe, tmp_path / "out")
    sparse, dense = layers_of(checkpoint)
    assert types_of(dense) == [kind] * 4
    assert sparse.feed_forward.experts.encoding == encoding
    halves = [layers_of(rank)[1].feed_forward.down.dense() for rank in checkpoint.split(2)]
    assert torch.equal(torch.cat(halves, dim=1), dense.feed_forward.down.dense())
    if weights == "random":
        assert dense.feed_forward.down.dense().std().item() == pytest.approx(0.02, rel=0.1)
        return
    assert CalibrationRecord.read(checkpoint.folder).samples == 0
    simulated = simulation(wide, checkpoint.folder, wanted=recipe.quantization)
    for name, module in simulated.named_modules():  # ModelOpt has no inputs in groups of 128.
        if name.endswith("input_quantizer") and (
            ".experts" in name or (kind is BlockLinear and "_proj" in name)
        ):
            module.forward = lambda x: IN_GROUPS.rounded(x.flatten(0, -2), x.dtype).view_as(x)
    # Lone tokens, since at this width one of a prompt's inputs is likely to be rounded the other way.
    tokens = [[token] for token in range(0, 240, 30)]
    assert median_error(our_logits(checkpoint.folder, tokens), reference_logits(simulated, tokens)) < 1e-5


@pytest.mark.parametrize("weights", ["pretrained", "random"])
@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"exclude_modules": ["*.k_proj"]}, r"k_proj but not \S+q_proj, and they run together"),
        ({"exclude_modules": ["*.down_proj"]}, r"exclude all of model.layers.0.mlp.experts, or none"),
        ({"exclude_modules": ["*.experts.3"]}, r"experts.3.gate_proj but not \S+experts.0.gate_proj"),
        ({"exclude_modules": ["model.layers.2"]}, "'model.layers.2' matches no projection"),
        ({"exclude_modules": ["model.layers.*"]}, "leaves nothing to quantize"),
        ({"exclude_modules": ["lm_head"], "algo": "none"}, "no effect with algo: none"),
        ({"granularity": "block"}, "blocks of 128 don't divide the width 32"),
        ({"granularity": "channel", "algo": "int4_awq"}, "only for algo: fp8"),
    ],
)
def test_what_cannot_be_is_refused_before_any_work(wanted, said, weights, tmp_path):
    source = tiny_experts(tmp_path / "model", "qwen3_moe")
    with pytest.raises(InputError, match=said):
        quant.quantize(recipe_for(source, weights, **wanted), tmp_path / "out")


def test_the_cache_and_a_finished_checkpoint_tell_the_settings_apart(tiny_llama, tmp_path, caplog):
    settings = [
        {"exclude_modules": ["model.layers.0"]},
        {},
        {"exclude_modules": ["*.1"]},
        {"granularity": "channel"},
    ]
    keys = [str(quant.checkpoint_key(recipe_for(tiny_llama, **each), tiny_llama)) for each in settings]
    assert len(set(keys)) == len(settings)
    folder = quant.quantize(recipe_for(tiny_llama, **settings[0]), tmp_path / "out").folder
    for wanted, warns in zip(settings, [False, False, True, True], strict=True):
        caplog.clear()
        assert quant.used_as_it_is(recipe_for(folder, **wanted), folder)
        assert ("not as the recipe says" in caplog.text) == warns
