"""Tensors and config keys are applied as `transformers` applies them, or are refused by name."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig

from llmctl.builder import build_engine
from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import GRAPH_VERSION, Program
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.kv_scales import SPELLINGS
from llmctl.runtime.engine.outdated import outdated
from llmctl.runtime.host.store import MARKER
from llmctl.runtime.models.weights import WeightReader
from tests.engine_cases import recipe_for, setup_for, tiny_checkpoint
from tests.format_cases import our_logits, rewrite
from tests.tiny_models import save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = ["full_attention", "sliding_attention"]
OLD_PROGRAM = Program(max_rows=1, steps=[])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def first_attention(folder):
    model = WeightReader(Checkpoint.open(folder), torch.float32, torch.device("cpu")).model()
    return next(iter(model.layers)).mixer.attention


@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("given", [{}, {"num_attention_heads": 64, "hidden_size": 8192}])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(family, given):
    spelled_out = json.loads(AutoConfig.for_model(family, **given).to_json_string(use_diff=False))
    assert ModelConfig.from_dict({"model_type": family, **given}) == ModelConfig.from_dict(spelled_out)


@pytest.mark.parametrize(
    ("family", "stated", "scaling", "expected"),
    [
        ("qwen2", 64, YARN, 256),
        ("qwen3", 80, YARN, 256),
        ("qwen3", 300, YARN, 300),
        ("qwen2", 64, {"type": "yarn", "factor": 2.0}, 128),
        ("llama", 64, {"type": "linear", "factor": 2.0}, 128),
        ("llama", 64, {"type": "dynamic", "factor": 2.0}, 64),
        ("llama", 64, LLAMA3, 256),
        ("llama", 128, LLAMA3, 128),
        ("gemma3_text", 64, {"rope_type": "linear", "factor": 8.0}, 64),
        ("gemma3_text", 64, YARN, 256),
    ],
)
def test_a_scaling_lengthens_the_context(family, stated, scaling, expected):
    config = {"model_type": family, "max_position_embeddings": stated, "rope_scaling": scaling}
    assert ModelConfig.from_dict(config).max_positions == expected


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("llama", {"layer_types": MIXED, "sliding_window": 8}, "layer_types has 'sliding_attention'"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"rope_theta": -1.0}, "rope_theta"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 0}, "num_key_value_heads"),
        ("mistral", {"layer_types": MIXED, "sliding_window": None}, "layer_types.*no sliding_window"),
        ("mistral", {"layer_types": MIXED[:1]}, "layer_types.*each of the 2 layers"),
        ("qwen2", {"layer_types": MIXED}, "layer_types.*use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.*full_attention"),
        ("gemma3_text", {"rope_parameters": YARN}, "rope_parameters has factor"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "rope_type"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation.*'relu'"),
    ],
)
def test_a_key_that_is_not_applied_is_refused(family, keys, words):
    with pytest.raises(InputError, match=words):
        ModelConfig.from_dict({"model_type": family, "num_hidden_layers": 2, **keys})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": YARN}, "10000.0 and not 500000.0"),
    ],
)
def test_a_key_that_transformers_drops_gets_a_warning(keys, words, caplog):
    ModelConfig.from_dict({"model_type": "llama", **keys})
    assert words in caplog.text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.layers.1.self_attn.q_proj.bias", "attention_bias"),
        ("model.layers.0.input_layernorm.bias", "no such bias"),
        ("lm_head.bias", "no such bias"),
        ("model.layers.2.input_layernorm.weight", "num_hidden_layers is 2"),
        ("model.layers.0.self_attn.q_norm.weight", "LlamaForCausalLM has no place"),
        ("model.layers.0.self_attn.sinks", "no place"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "merge_and_unload"),
        ("model.layers.0.mlp.up_proj.weight_zero_point", "no place"),
        ("model.embed_positions.weight", "no place"),
    ],
)
def test_a_tensor_without_a_place_is_refused(name, words, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", fp8=True, attention_bias=False)
    rewrite(folder, lambda tensors: tensors.update({name: torch.ones(64)}))
    for attempt in (our_logits, lambda folder: build_engine(recipe_for(folder), folder, tmp_path / "engine")):
        with pytest.raises(InputError, match=words) as caught:
            attempt(folder)
        assert name in str(caught.value)


def test_what_an_earlier_release_stored_with_such_a_tensor_still_runs(tmp_path, caplog):
    expected = our_logits(save_tiny_model(tmp_path))
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.bias": torch.ones(272)}))
    (tmp_path / MARKER).touch()
    assert torch.equal(our_logits(tmp_path), expected)
    assert caplog.text.count("lm_head.bias") == 1


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    edit_config(save_tiny_model(tmp_path, tie_word_embeddings=True), tie_word_embeddings=False)
    with pytest.raises(InputError, match=r"lm_head\.weight is missing.*tie_word_embeddings"):
        our_logits(tmp_path)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_takes_memory_only_if_it_differs_from_the_embedding(factor, tmp_path):
    before = TorchBackend(setup_for(save_tiny_model(tmp_path, tie_word_embeddings=True))).weight_bytes
    rewrite(
        tmp_path, lambda each: each.update({"lm_head.weight": each["model.embed_tokens.weight"] * factor})
    )
    setup = setup_for(tmp_path)
    assert TorchBackend(setup).weight_bytes - before == (factor - 1) * 272 * 64 * 4
    assert ("lm_head" in outdated(OLD_PROGRAM, setup)) == (factor == 2)
    assert not outdated(Program(max_rows=1, steps=[], graph_version=GRAPH_VERSION), setup)


@pytest.mark.parametrize("spelling", [*SPELLINGS, None])
def test_every_spelling_of_the_kv_scales_is_read_and_their_absence_is_told(spelling, tmp_path, caplog):
    def respell(tensors):
        for layer in range(2):
            for kind, scale in (("k", 0.5), ("v", 0.25)):
                del tensors[f"model.layers.{layer}.self_attn.{kind}_proj.{kind}_scale"]
                if spelling:
                    tensors[f"model.layers.{layer}.{spelling.format(kind)}"] = torch.tensor(scale)

    rewrite(tiny_checkpoint(tmp_path, fp8=True), respell)
    with caplog.at_level(logging.WARNING):
        attention = first_attention(tmp_path)
    expected = {None: (1, 1), "self_attn.kv_scale": (0.25, 0.25)}.get(spelling, (0.5, 0.25))
    assert (attention.k_scale, attention.v_scale) == expected
    assert caplog.text.count("declares an FP8 KV cache") == (spelling is None)
    assert bool(outdated(OLD_PROGRAM, setup_for(tmp_path))) == (spelling in SPELLINGS[2:])


def test_undeclared_kv_scales_are_read_for_a_run_that_asks_for_fp8(tmp_path):
    expected = first_attention(tiny_checkpoint(tmp_path, fp8=True))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert first_attention(tmp_path) == expected
