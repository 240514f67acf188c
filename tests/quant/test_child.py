"""Calibrating in a process that is a rank of a group."""

import logging
import sys

import pytest

from llmctl import LLM, InputError, LlmctlError, SamplingParams, load_recipe
from llmctl.quant import child
from llmctl.quant.checkpoints import quantize
from llmctl.runtime.checkpoint.folder import Checkpoint

SHORT = SamplingParams(max_tokens=4, ignore_eos=True)


def recipe_of(model, dataset="self", **quantization):
    calibration = {"dataset": dataset, "samples": 4, "max_seq_len": 32}
    return load_recipe(values={"model": model, "quantization": {"calibration": calibration, **quantization}})


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["fp8", "int4_awq"])
def test_a_model_is_calibrated_alike_while_two_ranks_run(tiny_llama, tmp_path, caplog, algo):
    recipe = recipe_of(tiny_llama, algo=algo)
    alone = quantize(recipe, tmp_path / "alone")
    with LLM(tiny_llama, tensor_parallel_size=2) as llm:
        before = llm.generate("Hi", SHORT).outputs
        with caplog.at_level(logging.INFO, "llmctl"):
            caplog.clear()
            beside = quantize(recipe, tmp_path / "beside")
        assert llm.generate("Hi", SHORT).outputs == before
    assert [file.read_bytes() for file in beside.weight_files()] == [
        file.read_bytes() for file in alone.weight_files()
    ]
    assert "Calibrating on 4 samples of self" in caplog.text


@pytest.mark.heavy
def test_the_childs_refusal_is_raised_as_it_is(tiny_llama, tmp_path):
    (texts := tmp_path / "texts.jsonl").write_text("")
    with pytest.raises(InputError, match=r"texts\.jsonl"):
        child.calibrate_in_child(recipe_of(tiny_llama, str(texts)), Checkpoint.open(tiny_llama), tmp_path)


def test_a_child_that_is_killed_gives_an_error(tiny_llama, tmp_path, monkeypatch):
    script = "import os; input(); os.kill(os.getpid(), 9)"
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(child, "is_in_a_group", lambda: True)
    with pytest.raises(LlmctlError, match="ended with signal 9"):
        quantize(recipe_of(tiny_llama), tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()
