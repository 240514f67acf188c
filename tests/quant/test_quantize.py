import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from llmctl import GateError, InputError, LlmctlError, QuantizationConfig, load_recipe, quant
from llmctl.quant import samples
from llmctl.quant.modelopt_steps import simulation
from llmctl.quant.own_samples import own_samples
from llmctl.quant.perplexity import model_perplexity, runtime_perplexity
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.data.hub_sets import HubUnreachableError
from tests.tiny_models import byte_tokenizer, reference_model, save_tiny_model

GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "tie_word_embeddings": False,
}
CPU = torch.device("cpu")
_random = random.Random(0)
TEXTS = ["".join(_random.choices("etaoin shrdlu", k=_random.choice([20, 40, 90]))) + "." for _ in range(8)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "articles.jsonl"
    path.write_text("".join(json.dumps({"id": "x", "article": text}) + "\n" for text in TEXTS))
    return path


def quantized(model, output, dataset="self", algo="fp8", kv_cache="fp8", **calibration):
    calibration = {"dataset": dataset, "samples": 6, "max_seq_len": 48, **calibration}
    wanted = {"algo": algo, "kv_cache": kv_cache, "calibration": calibration}
    return quant.quantize(load_recipe(values={"model": model, "quantization": wanted}), output)


def test_the_scales_are_the_ranges_of_the_samples_asked_for(tiny_llama, corpus, tmp_path, capsys):
    checkpoint = quantized(tiny_llama, tmp_path / "out", corpus)
    assert (checkpoint.algo, checkpoint.kv_cache) == ("fp8", "fp8")
    assert capsys.readouterr().out == ""
    assert (checkpoint.folder / "model.safetensors").stat().st_mode == (
        checkpoint.folder / "config.json"
    ).stat().st_mode

    model, largest = reference_model(tiny_llama), {}

    def note(name, tensor):
        largest[name] = max(largest.get(name, 0), tensor.abs().max().item())

    layer = model.model.layers[1]
    layer.mlp.down_proj.register_forward_pre_hook(
        lambda _, inputs: note("mlp.down_proj.input_scale", inputs[0])
    )
    note("self_attn.k_proj.weight_scale", layer.self_attn.k_proj.weight)
    for text in TEXTS[:6]:
        cache = DynamicCache()
        model(torch.tensor([byte_tokenizer().encode(text)[:48]]), past_key_values=cache)
        note("self_attn.k_proj.k_scale", cache.layers[1].keys)
        note("self_attn.v_proj.v_scale", cache.layers[1].values)
    tensors = load_file(checkpoint.folder / "model.safetensors")
    assert tensors["model.layers.1.mlp.down_proj.weight"].dtype == torch.float8_e4m3fn
    for name, magnitude in largest.items():
        assert tensors[f"model.layers.1.{name}"].item() == pytest.approx(magnitude / 448, rel=0.02), name

    record = CalibrationRecord.read(checkpoint.folder)
    held_out = [byte_tokenizer().encode(text)[:48] for text in TEXTS[6:]]
    assert (record.dataset, record.samples, record.fallback_from) == (str(corpus), 6, None)
    assert record.perplexity_before == pytest.approx(model_perplexity(model, held_out), rel=0.02)


@pytest.mark.parametrize(
    ("family", "algo", "kv_cache", "shape"),
    [
        ("llama", "fp8", "fp8", {"tie_word_embeddings": True}),
        ("llama", "none", "fp8", {}),
        ("mistral", "fp8", "none", {"shard_size": "100KB"}),
        ("qwen2", "fp8", "fp8", {}),
        ("qwen3", "fp8", "fp8", {}),
        ("gemma3_text", "fp8", "fp8", GEMMA),
    ],
)
def test_the_runtime_agrees_with_modelopts_simulation(tmp_path, family, algo, kv_cache, shape):
    source = save_tiny_model(tmp_path / "model", family, **shape)
    checkpoint = quantized(source, tmp_path / "out", algo=algo, kv_cache=kv_cache)
    assert (checkpoint.algo, checkpoint.kv_cache) == (algo, kv_cache)
    original = reference_model(source)
    # A random model finds only its own text likely, so only there does a wrong scale move the perplexity.
    texts = own_samples(original, checkpoint.config, None, 16, 64)
    simulated = model_perplexity(simulation(source, checkpoint.folder), texts)
    assert runtime_perplexity(checkpoint, texts, CPU) == pytest.approx(simulated, rel=0.003)
    assert simulated != pytest.approx(model_perplexity(original, texts), rel=0.003)


def test_a_16_bit_model_keeps_its_type_its_tokenizer_and_its_end_tokens(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "model")
    reference_model(tiny_llama, torch.float16).save_pretrained(source)
    (source / "generation_config.json").write_text('{"eos_token_id": [256, 257], "temperature": 0.6}')
    checkpoint = quantized(source, tmp_path / "out")
    assert (
        load_file(checkpoint.folder / "model.safetensors")["model.embed_tokens.weight"].dtype == torch.float16
    )
    assert (checkpoint.config.half_dtype, checkpoint.config.eos_token_ids) == ("float16", {256, 257})
    assert (checkpoint.folder / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


def test_an_unreachable_data_set_is_an_error_unless_the_recipe_falls_back(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    def unreachable(dataset, split):
        raise HubUnreachableError(f"{dataset} can't be reached")

    monkeypatch.setattr(samples, "records_with_text", unreachable)
    with pytest.raises(LlmctlError, match="fallback: self"):
        quantized(tiny_llama, tmp_path / "out", "cnn_dailymail")
    assert not (tmp_path / "out").exists()

    fallen = quantized(tiny_llama, tmp_path / "out", "cnn_dailymail", fallback="self")
    record = CalibrationRecord.read(fallen.folder)
    assert (record.dataset, record.fallback_from) == ("self", "cnn_dailymail")
    assert "own samples" in caplog.text
    own = quantized(tiny_llama, tmp_path / "own")
    assert own.weight_files()[0].read_bytes() == fallen.weight_files()[0].read_bytes()


def test_a_short_data_set_is_used_whole_and_checked_on_other_text(tiny_llama, corpus, tmp_path, caplog):
    record = CalibrationRecord.read(quantized(tiny_llama, tmp_path / "out", corpus, samples=50).folder)
    assert (record.samples, record.held_out) == (8, "self")
    assert "only 8 of the 50" in caplog.text


def test_an_fp8_checkpoint_is_used_as_it_is(tiny_llama, tmp_path, caplog):
    first = quantized(tiny_llama, tmp_path / "first", kv_cache="none")
    second = quantized(first.folder, tmp_path / "second", samples=2)
    assert second.weight_files()[0].read_bytes() == first.weight_files()[0].read_bytes()
    assert "used as it is" in caplog.text


@pytest.mark.parametrize("fault", ["NaN", "missing"])
def test_damaged_weights_are_refused_not_calibrated(tiny_llama, tmp_path, fault):
    source = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(tiny_llama / "model.safetensors")
    weight = tensors.pop("model.layers.1.mlp.up_proj.weight")
    if fault == "NaN":
        tensors["model.layers.1.mlp.up_proj.weight"] = weight * torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(InputError, match=rf"up_proj\.weight.*{fault}"):
        quantized(source, tmp_path / "out")


def test_random_weights_need_only_a_config_and_no_heavy_library(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    code = (
        "import pathlib, sys; from llmctl import load_recipe, quant\n"
        "recipe = load_recipe('fp8.yaml', values={'model': '.', 'weights': 'random'})\n"
        "made = quant.quantize(recipe, pathlib.Path('out'))\n"
        "assert (made.algo, made.kv_cache, made.random_seed) == ('fp8', 'fp8', 0)\n"
        "assert not {'torch', 'modelopt', 'huggingface_hub'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_a_large_loss_warns_and_a_limit_fails(caplog):
    record = CalibrationRecord("self", None, 1, 1, "cpu", "self", 99, 10.0, 12.0)
    record.judge(QuantizationConfig(max_perplexity_increase=21))
    assert "large loss" not in caplog.text
    record.judge(QuantizationConfig(kv_cache="fp8"))
    assert "(+20.0%) on 99 held-out tokens, which is a large loss; try quantization.kv_cache" in caplog.text
    with pytest.raises(GateError, match="19%"):
        record.judge(QuantizationConfig(max_perplexity_increase=19))
