"""What is particular to Gemma 4. test_experts.py compares its tokens with those of `transformers`."""

import json
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig

from llmctl import InputError, load_recipe, quant
from llmctl.recipes.loader import SHIPPED
from llmctl.runtime.checkpoint.config import ModelConfig
from tests.engine_cases import BUILD
from tests.expert_models import rewrite, tiny_experts
from tests.lora_cases import logit_errors, save_adapter
from tests.runtime.helpers import generate, random_prompts, start
from tests.runtime.models.test_models import assert_matches_transformers, edit_config

SHAPES = {"gemma-4-31b": (30.70e9, 16, 4), "gemma-4-26b-a4b": (25.23e9, 8, 2)}


def shape_of(name):
    return json.loads((SHIPPED / name / "config.json").read_text())


@pytest.mark.parametrize("name", SHAPES)
def test_googles_keys_mean_what_transformers_saves_for_them(name):
    config, (parameters, narrow, wide) = ModelConfig.from_folder(SHIPPED / name), SHAPES[name]
    saved = AutoConfig.from_pretrained(SHIPPED / name).to_json_string()
    assert config == ModelConfig.from_dict(json.loads(saved))
    heads = [(spec.num_kv_heads, spec.head_dim, spec.window) for spec in config.cache_specs]
    assert heads == ([(narrow, 256, 1024)] * 5 + [(wide, 512, 0)]) * (config.num_layers // 6)
    assert config.block_parameters + 262_144 * config.hidden_size == pytest.approx(parameters, rel=1e-3)


def test_zeros_in_the_experts_norm_tiny_scalars_and_a_last_layer_that_is_said_to_slide(tmp_path):
    def change(tensors):
        tensors["model.layers.0.pre_feedforward_layernorm_2.weight"][::2] = 0
        tensors["model.layers.0.layer_scalar"].fill_(1e-4)

    def as_google_writes_it(config):
        config.pop("per_layer_config", None)
        config.update(global_head_dim=32, num_global_key_value_heads=1)
        config["layer_types"][-1] = "sliding_attention"

    folder = rewrite(tiny_experts(tmp_path, "gemma4-moe", tie_word_embeddings=True), change)
    edit_config(folder, as_google_writes_it)
    assert_matches_transformers(folder, random_prompts([40]), 2)
    with pytest.raises(InputError, match=r"too small for torch\.float16; set dtype: bfloat16"):
        start(folder, dtype="float16")


def test_adapters_on_every_projection_match_peft_and_those_on_the_router_are_refused(tmp_path):
    folder = tiny_experts(tmp_path / "model", "gemma4-moe")
    adapter = save_adapter(folder, tmp_path / "all", r=4, target_modules=r".*(attn|mlp)\.\w+_proj")
    with closing(start(folder, dtype="float32", build=BUILD)) as executor:
        ((error, effect),) = logit_errors(executor, folder, [adapter])
        assert error.max() < 1e-4 < 0.02 < effect
        with pytest.raises(InputError, match="experts or their router"):
            executor.adapters.get(save_adapter(folder, tmp_path / "router", target_modules=["router.proj"]))


def test_random_weights_in_fp8_give_logits_that_depend_on_the_prompt(tmp_path):
    values = {"model": tiny_experts(tmp_path / "model", "gemma4-moe"), "weights": "random"}
    checkpoint = quant.quantize(load_recipe("fp8.yaml", values=values), tmp_path / "out")
    with closing(start(checkpoint.folder, device=torch.device("cpu"), build=BUILD)) as executor:
        requests = generate(executor, [[1, 2, 9], [3, 4, 9]], max_tokens=1, logprobs=True)
    first, second = (request.outputs[0].logprobs[0] for request in requests)
    assert -5.5 < min(first, second) < max(first, second) < -4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden_size_per_layer_input": 256}, "does not run per-layer embeddings, which Gemma 4 E2B"),
        (
            {"num_kv_shared_layers": 18},
            "num_kv_shared_layers is 18, but llmctl does not run layers that share",
        ),
        ({"use_bidirectional_attention": "all"}, "runs only causal attention"),
        ({"per_layer_config": {"05": {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters has no entry for sliding_attention"),
        ({"final_logit_softcapping": 0}, "final_logit_softcapping must be a positive number"),
        ({"top_k_experts": 129}, "top_k_experts is 129, but the model has only 128 experts"),
    ],
)
def test_what_cannot_run_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        ModelConfig.from_dict(shape_of("gemma-4-26b-a4b") | keys)
