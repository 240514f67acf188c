"""Drafters in engines: on several ranks, with adapters, and after quantizing."""

from contextlib import closing

import pytest
import torch

from llmctl import LLM, SamplingParams, load_recipe, quant
from llmctl.builder import build_engine
from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.host.machine import Gpu
from llmctl.runtime.parallel.spawn import spawn
from tests.engine_cases import recipe_for
from tests.lora_cases import generate_with, save_adapter
from tests.mtp_models import tiny_with_mtp
from tests.runtime.helpers import generate, random_prompts, start, tokens_of

PROMPTS, MTP = random_prompts([30, 3]), {"decoding_type": "MTP", "max_draft_len": 2, "adapt_draft_len": False}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tiny_with_mtp(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


@pytest.fixture
def draft_logits(monkeypatch):
    seen, draw = [], Runner.draw
    monkeypatch.setattr(Runner, "draw", lambda own, lag: seen.append(own.logits().clone()) or draw(own, lag))
    return seen


def test_two_ranks_draft_as_one_does(hybrid, tiny_llama, draft_logits, tmp_path):
    smaller = {**MTP, "decoding_type": "DraftTarget", "speculative_model_dir": str(tiny_llama)}
    engine = build_engine(
        recipe_for(hybrid, {}, backend="torch", dtype="float32"), hybrid, tmp_path / "engine"
    )
    with closing(spawn(2)) as ranks:
        for drafts in (MTP, smaller):
            found = []
            for size, team in ((1, None), (2, ranks)):
                keys = {"build.tensor_parallel_size": size, "runtime.speculative_config": drafts}
                with closing(engine.start(load_recipe(engine.recipe, values=keys), team)) as executor:
                    tokens = tokens_of(generate(executor, PROMPTS, max_tokens=20, temperature=3, seed=1))
                found.append((tokens, torch.cat(draft_logits)))
                draft_logits.clear()
            assert found[0][0] == found[1][0]
            torch.testing.assert_close(found[0][1], found[1][1], atol=1e-4, rtol=0)


def test_mtp_drafts_for_a_request_with_an_adapter(hybrid, tmp_path):
    adapters, found = [save_adapter(hybrid, tmp_path, target_modules=["q_proj", "down_proj"]), None], []
    for drafts in (None, MTP):
        with closing(start(hybrid, dtype="float32", runtime={"speculative_config": drafts})) as executor:
            requests = generate_with(executor, PROMPTS, adapters, max_tokens=20, temperature=3, seed=1)
        found.append(tokens_of(requests))
    assert found[0] == found[1]
    assert len(set(requests[0].outputs[0].token_times)) < 20


def test_a_calibrated_engine_keeps_the_head(hybrid, draft_logits, tmp_path):
    wanted = {"algo": "fp8", "calibration": {"dataset": "self", "samples": 4, "max_seq_len": 32}}
    quantized = quant.quantize(
        load_recipe(values={"model": hybrid, "quantization": wanted}), tmp_path / "fp8"
    )
    engine = build_engine(
        recipe_for(quantized.folder, {}, backend="torch"), quantized.folder, tmp_path / "engine"
    )
    first = []
    for model in (hybrid, engine.folder):
        with LLM(str(model), speculative_config=MTP) as llm:
            llm.generate(PROMPTS[0], SamplingParams(max_tokens=6, logit_bias={7: 100}))
        first.append(draft_logits[0][0])
        draft_logits.clear()
    assert 0.97 < torch.cosine_similarity(*first, dim=0) < 1


def test_an_engine_can_be_the_draft_model(tiny_llama, tmp_path):
    build_engine(recipe_for(tiny_llama, {}, backend="torch"), tiny_llama, tmp_path / "engine")
    (tmp_path / "recipe.yaml").write_text(
        f"model: {tiny_llama}\nruntime:\n  speculative_config:\n"
        "    {decoding_type: DraftTarget, speculative_model: engine, adapt_draft_len: false}\n"
    )
    with LLM(recipe=tmp_path / "recipe.yaml") as llm:
        output = llm.generate(PROMPTS[0], SamplingParams(max_tokens=30, ignore_eos=True)).outputs[0]
    assert len(set(output.token_times)) < 15


def test_mtp_takes_the_torch_back_end(hybrid, tmp_path, monkeypatch):
    built = build_engine(recipe_for(hybrid, {}, backend="torch"), hybrid, tmp_path / "engine")
    monkeypatch.setattr("llmctl.runtime.artifact.choice.obstacle", lambda *_: None)  # As if it had plans.
    gpu, keys = Gpu("RTX 4090", "sm89", 2**34, "13.0"), {"runtime.speculative_config": MTP}
    recipe = load_recipe(built.recipe, values={"backend": "auto"})
    assert built.choose_backend(recipe, gpu).backend == "tensorrt"
    assert built.choose_backend(load_recipe(recipe, values=keys), gpu).backend == "torch"
    with pytest.raises(InputError, match="MTP speculation reads hidden states"):
        built.choose_backend(load_recipe(recipe, values=keys | {"backend": "tensorrt"}), gpu)
