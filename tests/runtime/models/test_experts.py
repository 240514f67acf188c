"""The families with experts, and their dense relatives, against `transformers` in float32."""

import functools
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from llmctl.bench import baseline
from llmctl.builder import build_engine
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.hub import fetch_model
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.host.machine import RTX
from llmctl.runtime.parallel.spawn import spawn
from tests.engine_cases import BUILD, PROMPTS, recipe_for, setup_for
from tests.expert_models import MODELS, rewrite, tiny_experts, tiny_fp8, tiny_mxfp4
from tests.lora_cases import logit_errors, save_adapter
from tests.runtime.helpers import NGRAM, generate, random_prompts, start, tokens_of
from tests.runtime.models.test_models import assert_matches_transformers
from tests.tiny_models import reference_greedy, reference_model

SPARSE = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "gemma4-moe"]
QUANTIZED = {"fp8 blocks": tiny_fp8, "mxfp4": tiny_mxfp4}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return QUANTIZED[name](folder) if name in QUANTIZED else tiny_experts(folder, name)

    return make


@pytest.fixture(scope="module")
def ranks():
    with closing(spawn(2)) as leader:
        yield leader


def logits_of(folder):
    setup = setup_for(folder)
    return TorchBackend(setup).forward(prompt_state(setup, PROMPTS))


@pytest.mark.parametrize("name", [*MODELS, "mxfp4"])
def test_greedy_tokens_alone_and_batched(name, models):
    assert_matches_transformers(models(name), random_prompts([1, 150, 16, 7]), 8)


@pytest.mark.heavy
def test_real_granite_matches_transformers():
    folder = fetch_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), reference_model(folder)
    texts = ["Magellan and Elcano lead the first", "def fibonacci(n):", " ".join(map(str, range(20)))]
    prompts = tokenizer(texts)["input_ids"]
    expected = [reference_greedy(model, prompt, 12) for prompt in prompts]
    assert tokenizer.decode(expected[0]).startswith(" circumnavigation of the globe.")
    del model
    with closing(start(folder, dtype="float32", build={**BUILD, "max_num_tokens": 32})) as executor:
        assert tokens_of(generate(executor, prompts, max_tokens=12)) == expected


@pytest.mark.parametrize("name", [*SPARSE, "granite"])
def test_chunks_reuse_preemption_and_speculation_change_no_token(name, models):
    folder, prompts = models(name), [prompt * 4 for prompt in random_prompts([7, 6, 5])]
    model = reference_model(folder)
    expected = [reference_greedy(model, prompt, 24) for prompt in prompts]
    tight = {
        "max_num_tokens": 9,
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        "kv_cache_config": {"max_tokens": 96},
    }
    with closing(
        start(folder, dtype="float32", build={**BUILD, "max_seq_len": 64}, runtime=tight)
    ) as executor:
        assert tokens_of(generate(executor, prompts, max_tokens=24)) == expected
        assert executor.stats.tokens > sum(len(prompt) + 23 for prompt in prompts)  # Some were recomputed.
    drafts = NGRAM
    with closing(start(folder, dtype="float32", build=BUILD, runtime=drafts)) as executor:
        for _ in range(2):
            requests = generate(executor, prompts, max_tokens=24)
            assert tokens_of(requests) == expected
        assert all(request.cached_tokens for request in requests)
        assert executor.stats.sampled_rows > 2 * 3 * 24  # Some drafts were rejected.


@pytest.mark.parametrize("name", [*MODELS, *QUANTIZED])
def test_two_ranks_give_the_tokens_of_one_and_hold_half_the_weights(name, models, ranks, tmp_path):
    engine = build_engine(
        recipe_for(models(name), backend="torch", dtype="float32"), models(name), tmp_path / "e"
    )
    tokens, sizes = [], []
    for size, team in ((1, None), (2, ranks)):
        recipe = load_recipe(engine.recipe, values={"build.tensor_parallel_size": size})
        with closing(engine.start(recipe, team)) as executor:
            tokens.append(tokens_of(generate(executor, PROMPTS, max_tokens=6)))
            sizes.append(executor.memory_plan.weight_bytes)
    assert tokens[0] == tokens[1]
    assert 0.5 <= sizes[1] / sizes[0] < 0.55


@pytest.mark.parametrize("name", [*MODELS, *QUANTIZED])
def test_segments_give_the_torch_back_ends_logits(name, models, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    stand_in, setup = pytest.importorskip("tests.tensorrt_stand_in"), setup_for(models(name))
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=True)
    logits, expected = backend.forward(prompt_state(setup, PROMPTS)), logits_of(models(name))
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    # A value half way between two FP8 numbers may go to either, which moves the rest of its sequence.
    assert errors.quantile(0.2) < 1e-5
    assert errors.max() < (0.2 if "fp8" in name else 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "fp8 blocks",
        *(pytest.param(name, marks=pytest.mark.heavy) for name in ("mxfp4", "gemma4", "gemma4-moe")),
    ],
)
def test_tensorrt_compiles_the_segments_around_the_experts(name, models, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    recipe = recipe_for(models(name), {"targets": ["sm89"], "library": RTX})
    program = Program.read(build_engine(recipe, models(name), tmp_path / "engine").folder)
    assert ("experts" in [getattr(step, "plugin", None) for step in program.steps]) == (name != "gemma4")
    assert len(list(tmp_path.glob("engine/plans/*.plan"))) == sum(
        step.kind == "plan" for step in program.steps
    )


@pytest.mark.parametrize("name", SPARSE)
def test_experts_saved_as_transformers_holds_them_in_memory(name, models, tmp_path):
    reference_model(models(name)).save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(logits_of(tmp_path), logits_of(models(name)))


@pytest.mark.parametrize("name", SPARSE)
def test_adapters_on_attention_match_peft(name, models, tmp_path):
    adapter = save_adapter(models(name), tmp_path / "adapter", r=4, target_modules=ATTENTION)
    with closing(start(models(name), dtype="float32", build=BUILD)) as executor:
        (adapted, effect), (plain, _) = logit_errors(executor, models(name), [adapter, None])
    assert max(adapted.max(), plain.max()) < 1e-4 < 0.02 < effect


@pytest.mark.parametrize("stored", ["as parameters", "as modules"])
def test_adapters_on_experts_are_refused_by_name(stored, models, tmp_path):
    folder = models("qwen3_moe")
    if stored == "as parameters":
        adapter = save_adapter(folder, tmp_path, target_modules=[], target_parameters=["experts.down_proj"])
    else:  # As PEFT saved them with transformers 4, where each expert was a module.
        adapter, name = save_adapter(folder, tmp_path, target_modules=ATTENTION), "mlp.experts.3.up_proj"
        factors = {f"base_model.model.model.layers.0.{name}.lora_A.weight": torch.ones(8, 64)}
        factors[f"base_model.model.model.layers.0.{name}.lora_B.weight"] = torch.ones(32, 8)
        save_file(factors, tmp_path / "adapter_model.safetensors")
    with (
        closing(start(folder, build=BUILD)) as executor,
        pytest.raises(InputError, match="experts or their router"),
    ):
        executor.adapters.get(adapter)


@pytest.mark.parametrize("name", [*SPARSE, "mxfp4"])
def test_the_baseline_is_the_model_that_transformers_loads(name, models):
    loaded = baseline.load_model(Checkpoint.open(models(name)), torch.float32, torch.device("cpu"))
    torch.testing.assert_close(
        loaded.state_dict(), reference_model(models(name)).state_dict(), rtol=0, atol=0
    )


def test_the_memory_plan_and_the_costs_count_the_experts(models):
    model, config = reference_model(models("mixtral")), ModelConfig.from_folder(models("mixtral"))
    matrices = sum(each.numel() for each in model.parameters() if each.dim() > 1)
    assert config.block_parameters == matrices - 2 * model.lm_head.weight.numel()
    with closing(start(models("mixtral"), dtype="float32", build=BUILD)) as executor:
        assert executor.memory_plan.weight_bytes == pytest.approx(4 * matrices, rel=0.02)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "granitemoe", "granite", "gpt_oss"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(model_type):
    whole = AutoConfig.for_model(model_type).to_dict()
    assert ModelConfig.from_dict({"model_type": model_type}) == ModelConfig.from_dict(whole)


@pytest.mark.parametrize("tokens", [1, 3, 10])
def test_the_experts_that_a_step_touches_are_those_of_even_routing(tokens, models):
    spec = ModelConfig.from_folder(models("qwen3_moe")).layers[0].feed_forward
    scores = torch.rand(2000, tokens, 12, generator=torch.Generator().manual_seed(0))
    touched = sum(len(step.unique()) for step in scores.topk(3).indices) / 2000
    assert spec.parameters_read(tokens) == pytest.approx(12 * 64 + touched * 3 * 64 * 32, rel=0.01)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (None, {"num_experts_per_tok": 13}, "num_experts_per_tok is 13, but the model has only 12 experts"),
        (None, {"num_local_experts": 10**9}, "at most 1024 experts"),
        (
            None,
            {"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}},
            "experts in GPTQ with desc_act are not supported",
        ),
        (None, {"num_local_experts": 11}, r"holds model.layers.0.mlp.experts.11.*has no place"),
        (None, {"layer_types": ["sliding_attention"] * 2}, "this model runs only full_attention"),
        (None, {"hidden_act": "relu"}, "the activation 'relu' is not supported"),
        (None, {"moe_intermediate_size": 48}, r"experts.0.gate_proj.weight has shape \(32, 64\)"),
        (
            lambda tensors: tensors.pop("model.layers.1.mlp.experts.7.up_proj.weight"),
            {},
            "7.up_proj.weight is missing",
        ),
        (lambda tensors: tensors.pop("model.layers.1.mlp.gate.weight"), {}, "1.mlp.gate.weight is missing"),
    ],
)
def test_what_cannot_run_is_refused(change, config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        start(rewrite(tiny_experts(tmp_path, "qwen3_moe"), change, **config))
