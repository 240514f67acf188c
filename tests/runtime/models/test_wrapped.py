"""Checkpoints that hold a text model beside a vision tower, against the wrapper in `transformers`."""

import functools
import json
import shutil
import warnings
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from llmctl import InputError, LoRARequest
from llmctl.bench.baseline import load_model
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from tests.engine_cases import BUILD, FAMILIES, PROMPTS
from tests.expert_models import tiny_experts
from tests.hybrid_models import tiny_hybrid, with_vision_tower
from tests.lora_cases import generate_with
from tests.runtime.helpers import generate, start, tokens_of
from tests.runtime.models.test_hybrids import CPU, logits_of, quantized
from tests.tiny_models import reference_greedy, save_tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
YARN |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
UNTIED = {"tie_word_embeddings": False}  # A random Gemma whose head is its embedding repeats one token.
TEXT_MODELS = {
    "qwen3_5": tiny_hybrid,
    "qwen3_5_moe": functools.partial(tiny_hybrid, moe=True),
    "gemma3": lambda folder: save_tiny_model(folder, "gemma3_text", **FAMILIES["gemma3_text"], **UNTIED),
    "gemma4": lambda folder: tiny_experts(folder, "gemma4-moe"),
    "mistral3": lambda folder: save_tiny_model(folder, "mistral", sliding_window=None),
    "mistral3 ministral3": lambda folder: save_tiny_model(folder, "ministral3", rope_parameters=YARN),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("wrapped")
        with_vision_tower(TEXT_MODELS[name](folder / "text"), folder / "whole", name.split()[0])
        return folder / "whole"

    return make


def wrapper_of(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def edited(source, folder, change):
    config = shutil.copytree(source, folder) / "config.json"
    values = json.loads(config.read_text())
    change(values)
    config.write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_greedy_tokens_with_and_without_an_adapter_of_the_wrapper(name, models, tmp_path):
    model = wrapper_of(models(name))
    expected = [reference_greedy(model, prompt, 8) for prompt in PROMPTS]
    targets = r".*language_model.*\.(q_proj|o_proj|in_proj_qkv)"
    model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, target_modules=targets))
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path, save_embedding_layers=False)
    with closing(start(models(name), dtype="float32", build=BUILD)) as executor:
        assert tokens_of(generate(executor, PROMPTS, max_tokens=8)) == expected
        (adapted,) = tokens_of(
            generate_with(executor, PROMPTS[:1], [LoRARequest("a", 1, tmp_path)], max_tokens=8)
        )
    assert adapted == reference_greedy(model, PROMPTS[0], 8) != expected[0]


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_names_as_in_memory_and_a_draft_head_change_nothing(name, models, tmp_path):
    wrapper_of(models(name)).save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.layers.0.norm.weight": torch.ones(3)}
    save_file(tensors, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    assert torch.equal(logits_of(tmp_path), logits_of(models(name)))
    assert not [each for each in Checkpoint.open(tmp_path).tensors() if "vis" in each or "modal" in each]


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_quantize_and_the_baseline_take_the_text_model(name, models, tmp_path):
    def as_published(config):
        config["eos_token_id"], config["text_config"]["dtype"] = [256, 271], "bfloat16"
        del config["dtype"]

    source = edited(models(name), tmp_path / "source", as_published)
    (source / "generation_config.json").unlink()
    checkpoint, expected = quantized(source, tmp_path / "fp8"), logits_of(source)
    assert checkpoint.config.eos_token_ids == {256, 271}
    (file, stored) = checkpoint.tensors()["model.embed_tokens.weight"]
    assert load_file(file)[stored].dtype == torch.bfloat16
    alone = edited(
        models(name).parent / "text", tmp_path / "alone", lambda text: text.update(dtype="bfloat16")
    )
    assert torch.equal(
        logits_of(checkpoint.folder), logits_of(quantized(alone, tmp_path / "alone-fp8").folder)
    )
    baseline = load_model(Checkpoint.open(source), torch.float32, CPU)
    torch.testing.assert_close(baseline(torch.tensor(PROMPTS[:1])).logits[0], expected[:7], atol=1e-4, rtol=0)


def test_ministral_3_ends_where_its_queries_would_be_scaled(models):
    assert ModelConfig.from_folder(models("mistral3 ministral3")).max_positions == 256


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.pop("text_config"), "text_config is missing"),
        (lambda config: config["text_config"].update(model_type="mistral4"), "text model 'mistral4' is not"),
        (lambda config: config["text_config"].update(num_hidden_layers=1), "num_hidden_layers is 1"),
    ],
)
def test_what_cannot_run_is_refused(change, message, models, tmp_path):
    with pytest.raises(InputError, match=message):
        start(edited(models("mistral3"), tmp_path / "model", change))
