"""Qwen3.5 through the whole chain, against `transformers` in float32."""

import functools
import json
import shutil
from contextlib import closing

import pytest
import torch

from llmctl import load_recipe, quant
from llmctl.bench.baseline import load_model
from llmctl.builder import build_engine
from llmctl.quant.modelopt_steps import simulation
from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.host.machine import RTX
from llmctl.runtime.parallel.spawn import spawn
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import BUILD, PROMPTS, recipe_for, setup_for
from tests.hybrid_models import rounding_inputs_by_block, tiny_hybrid, tiny_hybrid_in_blocks
from tests.lora_cases import PROJECTIONS, generate_with, logit_errors, peft_model, save_adapter
from tests.runtime.helpers import generate, random_prompts, start, tokens_of
from tests.runtime.models.test_models import assert_matches_transformers
from tests.tiny_models import reference_greedy, reference_model

KINDS = ["dense", "moe"]
TARGETS = [*PROJECTIONS, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
CPU = torch.device("cpu")


def quantized(source, output, algo="fp8", **keys):
    wanted = {
        "algo": algo,
        "kv_cache": "none",
        "calibration": {"dataset": "self", "samples": 4, "max_seq_len": 32},
    }
    return quant.quantize(load_recipe(values={"model": source, "quantization": wanted, **keys}), output)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("hybrid")
        if name.endswith(" fp8"):
            return quantized(make(name.removesuffix(" fp8")), folder / "fp8").folder
        return tiny_hybrid(folder, moe=name == "moe")

    return make


def started(folder, build=None, **runtime):
    return closing(start(folder, dtype="float32", build={**BUILD, **(build or {})}, runtime=runtime))


def greedy(folder, prompts, count):
    model = reference_model(folder)
    return [reference_greedy(model, prompt, count) for prompt in prompts]


def logits_of(folder):
    setup = setup_for(folder)
    return TorchBackend(setup).forward(prompt_state(setup, PROMPTS))


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_alone_and_batched(kind, models):
    assert_matches_transformers(models(kind), random_prompts([1, 150, 16, 2, 3]), 8)


def test_attention_last_with_biases_yarn_and_a_tied_head(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 100.0}
    options = {"layer_types": None, "full_attention_interval": 3, "linear_conv_kernel_dim": 3}
    options |= {"attention_bias": True, "tie_word_embeddings": True}
    folder = tiny_hybrid(tmp_path, rope_parameters={**rope, "partial_rotary_factor": 0.5}, **options)
    assert_matches_transformers(folder, random_prompts([70, 5]), 6)


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_chunks_and_preemption(kind, models):
    prompts = random_prompts([28, 24, 20])
    policy = {"capacity_scheduler_policy": "MAX_UTILIZATION"}
    tight = {"max_num_tokens": 5, "scheduler_config": policy, "kv_cache_config": {"max_tokens": 96}}
    with started(models(kind), {"max_seq_len": 64}, **tight) as executor:
        assert tokens_of(generate(executor, prompts, max_tokens=24)) == greedy(models(kind), prompts, 24)
        assert executor.stats.tokens > sum(len(prompt) + 24 for prompt in prompts)  # Some were run twice.


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_next_turn_starts_from_a_snapshot(kind, models):
    (prompt,) = random_prompts([40])
    with started(models(kind)) as executor:
        for reused in (0, 32, 48, 80):
            (request,) = generate(executor, [prompt], max_tokens=20)
            (answer,) = tokens_of([request])
            assert [answer] == greedy(models(kind), [prompt], 20)
            assert request.cached_tokens == reused
            if reused:
                prompt = prompt + answer + [7, 8, 9]


@pytest.mark.parametrize("kind", KINDS)
def test_rejected_drafts_do_not_advance_the_state(kind, tmp_path):
    """With so few different tokens, drafts are frequent, and right now and then."""
    folder = tiny_hybrid(tmp_path, moe=kind == "moe", vocab_size=4, eos_token_id=None)
    prompts = random_prompts([30, 9], vocab_size=4)
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "adapt_draft_len": False}
    with started(folder, speculative_config=drafts) as executor:
        assert tokens_of(generate(executor, prompts, max_tokens=40)) == greedy(folder, prompts, 40)
        assert executor.stats.steps < 40  # Some drafts were accepted,
        assert executor.stats.sampled_rows > 2 * 40  # and some were not.


@pytest.mark.parametrize("kind", KINDS)
def test_beams(kind, models):
    model, prompts = reference_model(models(kind)), random_prompts([15, 3])
    with started(models(kind), {"max_beam_width": 3}) as executor:
        requests = generate(executor, prompts, max_tokens=10, beam_width=3, n=3)
    for prompt, request in zip(prompts, requests, strict=True):
        options = {"max_new_tokens": 10, "num_beams": 3, "num_return_sequences": 3, "eos_token_id": None}
        found = model.generate(torch.tensor([prompt]), **options)
        assert [output.token_ids for output in request.outputs] == found[:, len(prompt) :].tolist()


def test_two_ranks_with_an_adapter(models, tmp_path):
    with closing(spawn(2)) as ranks:
        for kind in KINDS:
            folder, requests = models(kind), [None, adapter_for(models(kind), tmp_path / kind), None]
            recipe = recipe_for(folder, {"tensor_parallel_size": 2}, backend="torch", dtype="float32")
            engine = build_engine(recipe, folder, tmp_path / kind / "engine")
            with closing(engine.start(recipe, ranks)) as executor:
                tokens = tokens_of(generate_with(executor, PROMPTS, requests, max_tokens=6))
            for prompt, request, got in zip(PROMPTS, requests, tokens, strict=True):
                assert got == reference_greedy(peft_model(folder, request), prompt, 6)


def adapter_for(folder, tmp_path):
    pattern = rf".*(attn|mlp|shared_expert)\.({'|'.join(TARGETS)})"
    return save_adapter(folder, tmp_path / "adapter", r=4, target_modules=pattern)


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_on_every_dense_projection_match_peft(kind, models, tmp_path):
    with started(models(kind)) as executor:
        (adapted, effect), (plain, _) = logit_errors(
            executor, models(kind), [adapter_for(models(kind), tmp_path), None]
        )
    assert max(adapted.max(), plain.max()) < 1e-4 < 0.02 < effect


@pytest.mark.parametrize("name", [*KINDS, *(f"{kind} fp8" for kind in KINDS)])
def test_segments_give_the_torch_back_ends_logits(name, models, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    stand_in, setup = pytest.importorskip("tests.tensorrt_stand_in"), setup_for(models(name))
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=True)
    logits, expected = backend.forward(prompt_state(setup, PROMPTS)), logits_of(models(name))
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    # A value half way between two FP8 numbers may go to either, which moves the rest of its sequence.
    assert errors.quantile(0.2) < 1e-5
    assert errors.max() < (0.2 if "fp8" in name else 1e-5)


@pytest.mark.parametrize(("name", "lora"), [("dense", True), ("moe fp8", False)])
def test_tensorrt_compiles_the_segments(name, lora, models, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    recipe = recipe_for(models(name), {"targets": ["sm89"], "library": RTX, "enable_lora": lora})
    program = Program.read(build_engine(recipe, models(name), tmp_path / "engine").folder)
    assert [getattr(step, "plugin", None) for step in program.steps].count("gated_delta_net") == 2
    plans = list(tmp_path.glob("engine/plans/*.plan"))
    assert len(plans) == len(program.plans)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_gives_the_logits_of_modelopts_simulation(kind, models):
    folder = models(f"{kind} fp8")
    tensors, module = open_tensors(Checkpoint.open(folder), CPU), "model.layers.0.linear_attn"
    assert tensors.read(f"{module}.in_proj_z.weight", (96, 64)).dtype == FP8
    assert tensors.read(f"{module}.in_proj_a.weight", (4, 64)).dtype != FP8
    simulated, original = simulation(models(kind), folder), reference_model(models(kind))
    with started(folder) as executor:
        seen = []
        executor.observe_logits = lambda request, at, logits: seen.append(logits.clone())
        generate(executor, [PROMPTS[1]], max_tokens=1, prompt_logprobs=True)
    logits = torch.cat(seen)
    errors, unquantized = (
        (logits - model(torch.tensor([PROMPTS[1]])).logits[0, : len(logits)]).norm(dim=1) / logits.norm(dim=1)
        for model in (simulated, original)
    )
    assert errors.quantile(0.2) < 1e-4 < 0.01 < unquantized.min()
    assert errors.max() < unquantized.max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algo", ["none", "fp8"])
def test_random_weights(kind, algo, models, tmp_path):
    checkpoint = quantized(models(kind), tmp_path / "random", algo, weights="random")
    tensors, module = open_tensors(checkpoint, CPU), "model.layers.0.linear_attn"
    assert (tensors.read(f"{module}.in_proj_qkv.weight", (160, 64)).dtype == FP8) == (algo == "fp8")
    assert tensors.read(f"{module}.in_proj_b.weight", (4, 64)).dtype != FP8
    logits = logits_of(checkpoint.folder)
    assert logits.isfinite().all()
    assert len(logits.unique(dim=0)) == len(logits)


@pytest.mark.parametrize("kind", KINDS)
def test_the_costs_are_those_of_transformers_tensors(kind, models):
    model, config = reference_model(models(kind)), ModelConfig.from_folder(models(kind))
    tensors = [each for name, each in model.model.layers.named_parameters() if "conv1d" not in name]
    assert config.block_parameters == sum(each.numel() for each in tensors if each.dim() > 1)
    assert config.sequence_bytes(10, 4) == 4 * (2 * (4 * 16 * 24 + 4 * 160) + 10 * 2 * 2 * 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"linear_num_value_heads": 5}, "linear_num_value_heads is 5, which is no multiple of the 2"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim is 256, but llmctl runs at most 128"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "a delta net with 'gelu_pytorch_tanh' is not supported"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types has 'sliding_attention'"),
        ({"layer_types": ["full_attention"] * 3}, "linear_attn.A_log .*has no place"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "partial_rotary_factor is 0.1"),
        ({"linear_conv_kernel_dim": 2}, "conv1d.weight has shape"),
    ],
)
def test_what_cannot_run_is_refused(keys, message, models, tmp_path):
    config = shutil.copytree(models("dense"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    with pytest.raises(InputError, match=message):
        start(config.parent)


def test_awq_calibration_and_too_many_ranks_are_refused(models, tmp_path):
    with pytest.raises(InputError, match=r"int4_awq.*delta nets"):
        quantized(models("dense"), tmp_path / "awq", "int4_awq")
    with pytest.raises(InputError, match="does not divide the 2 key heads"):
        Checkpoint.open(models("dense")).for_rank(0, 4)


def test_an_adapter_on_the_shared_experts_gate_is_refused(models, tmp_path):
    adapter = save_adapter(models("moe"), tmp_path / "adapter", target_modules=["shared_expert_gate"])
    with started(models("moe")) as executor, pytest.raises(InputError, match="experts or their router"):
        executor.adapters.get(adapter)


def test_fp8_in_blocks_on_one_rank_and_two(tmp_path):
    """As Qwen publishes it. The peer holds the dequantized weights, and rounds the inputs of their GEMMs."""
    folder = tiny_hybrid_in_blocks(tmp_path / "model")
    model, logits = load_model(Checkpoint.open(folder), torch.float32, CPU), logits_of(folder)[:7]
    model.set_experts_implementation("eager")
    with rounding_inputs_by_block():
        errors = (model(torch.tensor(PROMPTS[:1])).logits[0] - logits).norm(dim=1) / logits.norm(dim=1)
    assert errors.quantile(0.2) < 1e-4
    assert errors.max() < 0.2
    tokens = []
    with closing(spawn(2)) as ranks:
        for size, team in ((1, None), (2, ranks)):
            recipe = recipe_for(folder, {"tensor_parallel_size": size}, backend="torch", dtype="float32")
            with closing(build_engine(recipe, folder, tmp_path / str(size)).start(recipe, team)) as executor:
                tokens.append(tokens_of(generate(executor, PROMPTS, max_tokens=4)))
    assert tokens[0] == tokens[1]
