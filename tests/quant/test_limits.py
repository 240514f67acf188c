"""Calibration when memory or the disk runs out, and on folders that were saved in unusual ways."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from llmctl import InputError, load_recipe, quant
from llmctl.quant import modelopt_steps
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.host import machine
from tests.folder_cases import SAVES, SINGLE, WRAPPED, renamed
from tests.tiny_models import reference_model

CPU = torch.device("cpu")


def recipe(model, algo="fp8", **calibration):
    calibration = {"dataset": "self", "samples": 6, "max_seq_len": 40, **calibration}
    wanted = {"algo": algo, "kv_cache": "fp8", "calibration": calibration}
    return load_recipe(values={"model": model, "quantization": wanted})


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def limit_memory(monkeypatch, tokens):
    """Passes of more tokens, and more than 20 rows of logits, fail once their layers have run."""
    step, failed = TorchBackend.forward, set()

    def fail(kind):
        failed.add(kind)
        raise torch.OutOfMemoryError

    def check(model, arguments, keywords, output):
        ids = arguments[0] if arguments else keywords["input_ids"]
        if keywords.get("use_cache") and len(ids) > 2:
            fail("sampling")
        if ids.numel() > tokens:
            fail("calibration")
        if output.logits.shape[1] > 20:
            fail("logits")

    def load_model(*arguments, load=modelopt_steps.load_model):
        model = load(*arguments)
        model.register_forward_hook(check, with_kwargs=True)
        return model

    monkeypatch.setattr(modelopt_steps, "load_model", load_model)
    monkeypatch.setattr(
        TorchBackend,
        "forward",
        lambda self, state: step(self, state) if len(state["token_ids"]) <= 64 else fail("runtime"),
    )
    return failed


@pytest.mark.parametrize("algo", ["fp8", "int4_awq"])
def test_passes_shrink_and_give_the_same_checkpoint(algo, tiny_llama, tmp_path, monkeypatch):
    roomy = quant.quantize(recipe(tiny_llama, algo), tmp_path / "roomy")
    failed = limit_memory(monkeypatch, tokens=45)
    tight = quant.quantize(recipe(tiny_llama, algo), tmp_path / "tight")
    assert failed == {"sampling", "logits", "runtime", *(["calibration"] if algo == "fp8" else [])}
    found, expected = (load_file(each.folder / SINGLE) for each in (tight, roomy))
    assert found.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(found[name].float(), expected[name].float(), rtol=1e-5, atol=0)
    found, expected = (CalibrationRecord.read(each.folder) for each in (tight, roomy))
    assert found.perplexity_before == pytest.approx(expected.perplexity_before, rel=1e-5)
    assert found.perplexity_after == pytest.approx(expected.perplexity_after, rel=3e-3)


def test_the_advice_for_a_sample_that_does_not_fit_helps(tiny_llama, tmp_path, monkeypatch):
    limit_memory(monkeypatch, tokens=30)
    with pytest.raises(
        InputError, match=r"one sample at a time; lower quantization\.calibration\.max_seq_len"
    ):
        quant.quantize(recipe(tiny_llama), tmp_path / "out")
    assert quant.quantize(recipe(tiny_llama, max_seq_len=30), tmp_path / "out").algo == "fp8"


def test_a_model_that_does_not_fit_is_not_blamed_on_the_samples(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(modelopt_steps, "load_model", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match="ran out of memory holding the model") as raised:
        quant.quantize(recipe(tiny_llama), tmp_path / "out")
    assert "max_seq_len" not in str(raised.value)


def test_a_gpu_takes_what_a_cpu_calibrated(tiny_llama, monkeypatch, caplog):
    wanted = recipe(tiny_llama, samples="auto")
    monkeypatch.setattr(machine, "find_gpu", lambda: None)
    key = quant.checkpoint_key(wanted, tiny_llama)
    monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("Some GPU", "sm90", 2**34, "13.0"))
    assert quant.checkpoint_key(wanted, tiny_llama) == key
    with caplog.at_level("INFO", "llmctl"):
        CalibrationRecord("self", None, 16, 1, "cpu", "self", 99, 10.0, 10.0).judge(wanted.quantization)
    assert "calibrated on a CPU, on 16 samples" in caplog.text


def test_a_disk_that_takes_no_more_is_bad_input(tiny_llama, tmp_path, monkeypatch):
    """A limit on file sizes stands in for a full disk, and fails the same write inside safetensors."""

    def export(*arguments, export=modelopt_steps.export):
        limits, handler = (
            resource.getrlimit(resource.RLIMIT_FSIZE),
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            export(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    monkeypatch.setattr(modelopt_steps, "export", export)
    with pytest.raises(InputError, match=os.strerror(errno.EFBIG)):
        quant.quantize(recipe(tiny_llama), tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))


def test_weights_that_change_during_calibration_are_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("llmctl.quant.calibration.calibrate", lambda *_: os.utime(folder / SINGLE, (1, 1)))
    with pytest.raises(InputError, match="changed while it was being calibrated"):
        quant.quantize(recipe(folder), tmp_path / "out")


@pytest.mark.parametrize("save", [*SAVES, *WRAPPED])
def test_calibration_loads_the_weights_that_a_run_does(save, folder, tiny_llama):
    if save in SAVES:
        SAVES[save](folder)
    else:
        renamed(folder, WRAPPED[save])
    loaded = modelopt_steps.load_model(Checkpoint.open(folder), torch.float32, CPU)
    expected = reference_model(folder if save in SAVES else tiny_llama)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_export_of_an_unusual_folder_is_a_usual_one(folder, tmp_path):
    renamed(folder, WRAPPED["compiled"])
    SAVES["a file that the config names"](folder)
    checkpoint = quant.quantize(recipe(folder), tmp_path / "out")
    stored = load_file(folder / "best" / "weights.safetensors")
    assert checkpoint.weight_files() == [checkpoint.folder / SINGLE]
    assert torch.equal(
        load_file(checkpoint.folder / SINGLE)["lm_head.weight"], stored["_orig_mod.lm_head.weight"]
    )


def test_calibration_never_gets_freshly_initialised_weights(folder):
    renamed(folder, lambda name: name.replace("lm_head", "score"))
    with pytest.raises(InputError, match=r"lm_head\.weight is missing"):
        modelopt_steps.load_model(Checkpoint.open(folder), torch.float32, CPU)
