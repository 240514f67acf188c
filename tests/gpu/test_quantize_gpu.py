"""Calibration and `LLM` on a GPU."""

import gc

import pytest
import torch
from safetensors.torch import load_file

from llmctl import LLM, SamplingParams, load_recipe, quant
from llmctl.quant import calibration, placement
from llmctl.quant.record import CalibrationRecord
from tests.format_cases import our_logits
from tests.kernel_cases import relative_error
from tests.quant.test_placement import MODELS, recipe_for, tensors_of

pytestmark = pytest.mark.gpu


@pytest.fixture
def quantize_on_both(tiny_llama, tmp_path, monkeypatch):
    """The GPU's checkpoint and the CPU's, from the same text."""

    def run(**keys):
        data = tmp_path / "data.txt"
        data.write_text("".join(f"Line {line} of the text, {'and more ' * line}\n" for line in range(24)))
        wanted = {**keys, "calibration": {"dataset": data, "samples": 8}}
        recipe = load_recipe(values={"model": tiny_llama, "quantization": wanted})
        on_gpu = quant.quantize(recipe, tmp_path / "gpu")
        monkeypatch.setattr(calibration, "default_device", lambda: torch.device("cpu"))
        return on_gpu, quant.quantize(recipe, tmp_path / "cpu")

    return run


def test_a_gpu_calibrates_the_scales_that_a_cpu_does(quantize_on_both):
    on_gpu, on_cpu = quantize_on_both(kv_cache="fp8")
    assert CalibrationRecord.read(on_gpu.folder).device == "cuda"
    found, expected = (load_file(checkpoint.weight_files()[0]) for checkpoint in (on_gpu, on_cpu))
    assert found.keys() == expected.keys()
    for name in (name for name in expected if name.endswith("_scale")):
        assert found[name].item() == pytest.approx(expected[name].item(), rel=0.1), name


def test_awq_loses_as_little_on_a_gpu_as_on_a_cpu(tiny_llama, quantize_on_both):
    """The searches may choose other smoothings, so the checkpoints are compared by their logits."""
    on_gpu, on_cpu = quantize_on_both(algo="int4_awq")
    assert (CalibrationRecord.read(on_gpu.folder).device, on_gpu.algo) == ("cuda", "int4_awq")
    found, expected = (
        relative_error(our_logits(each.folder), our_logits(tiny_llama)) for each in (on_gpu, on_cpu)
    )
    assert found == pytest.approx(expected, rel=0.25)


def test_an_llm_quantizes_on_the_way_and_gives_its_memory_back(tiny_llama):
    wanted = {"kv_cache": "fp8", "calibration": {"dataset": "self", "samples": 8, "max_seq_len": 32}}
    with LLM(tiny_llama, backend="torch", quantization=wanted, max_batch_size=2048) as llm:
        outputs = llm.generate(["Hello", "é" * 40], SamplingParams(max_tokens=9, ignore_eos=True))
        assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 9]
        running = torch.cuda.memory_allocated()
    gc.collect()
    cache_bytes = 2048 * 2048 * 128  # Sequences, positions, and bytes a token.
    assert running - torch.cuda.memory_allocated() >= cache_bytes


def test_a_model_that_is_half_in_host_memory_gives_the_same_scales(tmp_path, monkeypatch):
    source = MODELS["qwen3_moe"](tmp_path / "model")
    whole = quant.quantize(recipe_for(source), tmp_path / "whole")
    size = 2 * placement.parameter_count(whole.config) // torch.cuda.device_count()
    monkeypatch.setattr(
        placement, "free_bytes", lambda device: 0.9 * size if device.type == "cuda" else 2**30
    )
    spread = quant.quantize(recipe_for(source), tmp_path / "spread")
    found, expected = (
        {name: each for name, each in tensors_of(checkpoint).items() if name.endswith("scale")}
        for checkpoint in (spread, whole)
    )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)
    found, expected = (CalibrationRecord.read(each.folder).perplexity_after for each in (spread, whole))
    assert found == pytest.approx(expected, rel=0.03)
