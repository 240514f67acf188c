"""Calibrating models with experts, and giving them random weights."""

import json
import logging
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from llmctl import InputError, load_recipe, quant
from llmctl.quant.modelopt_steps import simulation
from llmctl.quant.perplexity import model_perplexity, runtime_perplexity
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.experts import Experts
from llmctl.runtime.weights.experts import Encoding
from tests.engine_cases import BUILD
from tests.expert_models import tiny_experts, tiny_fp8, tiny_mxfp4
from tests.quant.test_quantize import quantized
from tests.runtime.helpers import generate, random_prompts, start
from tests.tiny_models import byte_tokenizer, reference_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "granite", "gpt_oss", "gemma4-moe"])
def test_an_export_runs_as_modelopt_simulates_it(name, tmp_path):
    source = tiny_experts(tmp_path / "model", name)
    checkpoint, texts = quantized(source, tmp_path / "out"), random_prompts([60] * 8)
    simulated = model_perplexity(simulation(source, checkpoint.folder), texts)
    assert runtime_perplexity(checkpoint, texts, CPU) == pytest.approx(simulated, rel=0.005)
    assert CalibrationRecord.read(checkpoint.folder).unseen_experts == (None if name == "granite" else 0)


def test_experts_that_saw_no_token_are_counted_and_get_safe_scales(tmp_path, caplog):
    source, corpus = tiny_experts(tmp_path / "model", "qwen3_moe"), tmp_path / "texts.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in ("ab", "held out")))
    checkpoint = quantized(source, tmp_path / "out", corpus, samples=1)
    model = reference_model(source)
    routers = model(torch.tensor([byte_tokenizer().encode("ab")]), output_router_logits=True).router_logits
    seen = [logits.topk(3).indices.unique().tolist() for logits in routers]
    record = CalibrationRecord.read(checkpoint.folder)
    assert record.unseen_experts == 24 - sum(map(len, seen)) >= 12
    with caplog.at_level(logging.INFO, "llmctl"):
        record.judge(load_recipe("fp8.yaml").quantization)
    assert f"{record.unseen_experts} experts saw no token" in caplog.text

    tensors, unseen = load_file(checkpoint.folder / "model.safetensors"), min({*range(12)} - {*seen[1]})
    scales = [
        tensors[f"model.layers.1.mlp.experts.{each}.down_proj.input_scale"] for each in (unseen, *seen[1])
    ]
    assert scales[0] == max(scales) > 0
    peak = model.model.layers[1].mlp.experts.down_proj[unseen].abs().max().item()
    stored = tensors[f"model.layers.1.mlp.experts.{unseen}.down_proj.weight_scale"]
    assert stored.item() == pytest.approx(peak / 448, rel=0.01)


def test_int4_is_refused_before_any_work(tmp_path):
    values = {"model": tiny_experts(tmp_path / "model", "mixtral")}
    with pytest.raises(InputError, match="int4_awq can't calibrate a model with experts; use algo: fp8"):
        quant.quantize(load_recipe(values=values | {"quantization": {"algo": "int4_awq"}}), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "wanted", "encoding"),
    [
        ("mixtral", None, Encoding.PLAIN),
        ("granitemoe", {"algo": "fp8"}, Encoding.FP8),
        ("mxfp4", None, Encoding.MXFP4),
        ("mxfp4", {"algo": "fp8"}, Encoding.FP8),
        ("qwen3_moe", {"algo": "int4_awq"}, Encoding.INT4),
        ("blocks", None, Encoding.FP8_BLOCKS),
        ("blocks", {"algo": "fp8"}, Encoding.FP8),
    ],
)
def test_random_experts_have_the_format_asked_for_and_all_get_tokens(
    name, wanted, encoding, tmp_path, monkeypatch
):
    make = {"blocks": tiny_fp8, "mxfp4": tiny_mxfp4}.get(name, partial(tiny_experts, name=name))
    source = make(tmp_path / "model")
    recipe = load_recipe(values={"model": source, "weights": "random", "quantization": wanted})
    checkpoint, picked, route = quant.quantize(recipe, tmp_path / "out"), set(), Experts.route
    first = next(iter(WeightReader(checkpoint, torch.float32, CPU).model().layers)).feed_forward.experts
    assert first.encoding == encoding

    def watch(plugin, *arguments):
        gates, choices = route(plugin, *arguments)
        picked.update(choices.flatten().tolist())
        return gates, choices

    monkeypatch.setattr(Experts, "route", watch)
    with closing(start(checkpoint.folder, device=CPU, build=BUILD)) as executor:
        requests = generate(executor, random_prompts([9] * 4), max_tokens=2, logprobs=True)
    assert all(-8 < logprob < 0 for request in requests for logprob in request.outputs[0].logprobs)
    assert len(picked) == checkpoint.config.layers[0].feed_forward.num_experts
