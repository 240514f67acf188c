"""The executor on a GPU, against `transformers`."""

import json
from importlib.resources import files

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llmctl import pipeline
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.fp8 import FP8
from llmctl.runtime.models.tensors import open_tensors
from llmctl.runtime.quant_config import QUANT_CONFIG
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.runtime.test_models import GEMMA
from tests.tiny_models import reference_greedy, reference_model, save_tiny_model

pytestmark = pytest.mark.gpu
EAGER = {"capacity_scheduler_policy": "MAX_UTILIZATION"}


@pytest.mark.parametrize(
    ("model_type", "options", "runtime"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_cuda_graph": False, "disable_overlap_scheduler": True}),
        ("llama", {}, {"cuda_graph_batch_sizes": [2], "cuda_graph_padding_enabled": False}),
        ("llama", {}, {"torch_compile": True}),
        ("llama", {}, {"speculative_config": {"decoding_type": "Lookahead"}}),
        ("llama", {}, {"speculative_config": {"decoding_type": "NGram"}}),
        (
            "llama",
            {},
            {"kv_cache_config": {"max_tokens": 448, "host_cache_size": 2**20}, "scheduler_config": EAGER},
        ),
        ("mistral", {"sliding_window": 50}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}, {}),
        ("gemma3_text", GEMMA, {"speculative_config": {"decoding_type": "Lookahead"}}),
    ],
)
def test_float32_greedy_tokens_match_transformers(model_type, options, runtime, tmp_path):
    folder = save_tiny_model(tmp_path, model_type, **options)
    prompts = random_prompts([1, 300, 16, 129, 7, 64, 3, 200, 31])
    prompts.append([*prompts[1][:200], 5])
    model = reference_model(folder)
    executor = start(
        folder, dtype="float32", build={"max_num_tokens": 128, "max_batch_size": 7}, runtime=runtime
    )
    expected = [reference_greedy(model, prompt, 12) for prompt in prompts]
    assert tokens_of(generate(executor, prompts, max_tokens=12)) == expected


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_beams_penalties_and_speculation_give_the_cpus_tokens(backend, tmp_path):
    folder, prompts = (
        save_tiny_model(tmp_path / "model", vocab_size=32, eos_token_id=3),
        random_prompts([70, 9, 1], 32),
    )
    keys = {"dtype": "float32", "build": {"max_batch_size": 8, "max_num_tokens": 256, "max_beam_width": 3}}
    recipe = Recipe.from_dict({"model": str(folder), "backend": backend, **keys})
    recipe.runtime.speculative_config = {"decoding_type": "Lookahead"}
    executors = start(folder, device=torch.device("cpu"), **keys), pipeline.engine_for(recipe).start(recipe)
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.2, "min_tokens": 5, "ignore_eos": False}
    for params in ({"beam_width": 3}, penalties, {"temperature": 0.4, "seed": 1}):
        expected, got = (tokens_of(generate(each, prompts, max_tokens=30, **params)) for each in executors)
        assert got == expected


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    """The 8B shape in FP8, cut to two layers."""
    folder = tmp_path_factory.mktemp("two-layers")
    config = json.loads((files("llmctl.recipes") / "shipped/llama-3.1-8b/config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    (folder / RANDOM_WEIGHTS).write_text('{"seed": 0}')
    (folder / QUANT_CONFIG).write_text(
        '{"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}'
    )
    return folder


def dequantized_model(folder):
    tensors = open_tensors(Checkpoint.open(folder), torch.device("cuda"))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        value = tensors.read(name, tuple(parameter.shape))
        parameter.data = value.float() * (tensors.scale(f"{name}_scale") if value.dtype == FP8 else 1)
    return model.eval()


def test_the_timed_path_agrees_with_transformers_and_compiles_nothing(two_layers, monkeypatch):
    """The peer does not round activations or the cache to FP8, which leaves some noise in the logits."""
    import triton

    build = {"max_batch_size": 2048, "max_num_tokens": 8192, "max_seq_len": 8192}
    executor = start(two_layers, build=build, runtime={"kv_cache_config": {"max_tokens": 200_000}})
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"])
    )
    model = dequantized_model(two_layers)
    for batch, longest in [(1, 2000), (13, 1500), (50, 300), (100, 200), (250, 130), (1100, 60)]:
        lengths = [longest - index * 7 % longest for index in range(batch)]
        requests = generate(executor, random_prompts(lengths, 128256, batch), max_tokens=16, logprobs=True)
        errors, agreeing = [], []
        for request in requests[:: max(1, batch // 6)]:
            output = request.outputs[0]
            ids = torch.tensor([request.prompt_token_ids + output.token_ids[:-1]], device="cuda")
            with torch.no_grad():
                logprobs = model(ids, logits_to_keep=16).logits[0].log_softmax(1).cpu()
            chosen = logprobs[range(16), output.token_ids]
            errors.append((chosen - torch.tensor(output.logprobs)).abs())
            agreeing.append((logprobs > chosen[:, None]).sum(1) < 5)
        error, top5 = torch.cat(errors).mean().item(), torch.cat(agreeing).float().mean().item()
        print(f"batch {batch}: mean log-probability error {error:.3f}, in the peer's top five {top5:.2f}")
        assert error < 0.25  # A token chosen without regard to the model would be off by about 5.
        assert top5 > 0.85
    generate(executor, random_prompts([9, 77]), max_tokens=3, top_k=5, top_p=0.5, prompt_logprobs=True)
    assert compiled == []
