"""Every family against `transformers`, in float32."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.config import ModelConfig
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 20,
    "query_pre_attn_scalar": 24,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "shard_size": "100KB"}),
    "llama2-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "llama2-dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "llama3.1": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "llama3.2": ("llama", {"tie_word_embeddings": True, "head_dim": 32}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 50}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "gemma3": ("gemma3_text", GEMMA),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
}
LIMITS = {"max_num_tokens": 128, "max_batch_size": 4, "tokens_per_block": 16}


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def assert_matches_transformers(folder, prompts, count):
    model = reference_model(folder)
    expected = [reference_greedy(model, prompt, count) for prompt in prompts]
    executor = start(folder, dtype="float32", build=LIMITS, runtime={"kv_cache_config": {"max_tokens": 4096}})
    assert tokens_of(generate(executor, prompts, max_tokens=count)) == expected
    for prompt, tokens in zip(prompts, expected, strict=True):
        executor.reset_prefix_cache()
        assert tokens_of(generate(executor, [prompt], max_tokens=count)) == [tokens]

    longest = max(prompts, key=len)
    with torch.no_grad():
        logprobs = model(torch.tensor([longest])).logits[0].log_softmax(1)
    (scored,) = generate(executor, [longest], max_tokens=1, prompt_logprobs=True, logprobs=True)
    wanted = logprobs[range(len(longest)), longest[1:] + scored.outputs[0].token_ids].tolist()
    assert scored.prompt_logprobs + scored.outputs[0].logprobs == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_match_transformers(name, tmp_path):
    model_type, options = MODELS[name]
    folder = save_tiny_model(tmp_path / name, model_type, **options)
    assert_matches_transformers(folder, random_prompts([1, 300, 16, 129, 7, 64]), 12)


@pytest.mark.real_model
def test_smollm_matches_transformers(smollm):
    from transformers import AutoTokenizer

    texts = [
        "The capital of France is",
        "def fibonacci(n):",
        " ".join(f"Step {n} follows." for n in range(30)),
    ]
    prompts = AutoTokenizer.from_pretrained(smollm)(texts)["input_ids"]
    assert len(prompts[-1]) > LIMITS["max_num_tokens"]
    assert_matches_transformers(smollm, prompts, 12)


@pytest.mark.parametrize(("name", "type_key"), [("llama3.1", "rope_type"), ("llama2-linear", "type")])
def test_old_rope_spelling_means_the_same(name, type_key, tmp_path):
    folder = save_tiny_model(tmp_path, "llama", **MODELS[name][1])
    new = ModelConfig.from_folder(folder)

    def respell(config):
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        rope[type_key] = rope.pop("rope_type")
        config["rope_scaling"] = rope

    edit_config(folder, respell)
    assert ModelConfig.from_folder(folder) == new


def test_gemmas_old_spelling_means_the_same(tmp_path):
    new = ModelConfig.from_folder(save_tiny_model(tmp_path, "gemma3_text", **GEMMA))
    old = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    edit_config(
        tmp_path, lambda c: c.update(old, rope_parameters=None, layer_types=None, sliding_window_pattern=2)
    )
    assert ModelConfig.from_folder(tmp_path) == new


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \(96, 64\)"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' checkpoints are not"),
    ],
)
def test_a_config_that_we_cannot_run_is_refused(change, message, tmp_path):
    edit_config(save_tiny_model(tmp_path), lambda config: config.update(change))
    with pytest.raises(InputError, match=message):
        start(tmp_path)


def poison(file):
    tensors = load_file(file)
    next(iter(tensors.values())).view(-1)[3] = torch.nan
    save_file(tensors, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "lists the shard"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is damaged"),
        (poison, "holds NaN"),
    ],
)
def test_damaged_weights_are_named(damage, message, tmp_path):
    shard = sorted(save_tiny_model(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(InputError, match=message) as caught:
        start(tmp_path)
    assert shard.name in str(caught.value)
