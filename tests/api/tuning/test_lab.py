"""The process that measures, and the engine that it keeps loaded."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from llmctl import load_recipe
from llmctl.api.tuning.lab import Lab, MeasurementError, OutOfTimeError
from llmctl.api.tuning.texts import Texts
from llmctl.api.tuning.workbench import Workbench
from llmctl.bench.workload import Workload
from llmctl.runtime.backends.torch_backend import TorchBackend
from tests.api.tuning.unruly import Unruly
from tests.expert_models import WIDE, tiny_experts, tiny_fp8


def test_whatever_ends_a_measurement_the_next_one_runs(caplog):
    with closing(Lab(Unruly)) as lab, caplog.at_level(logging.INFO, "llmctl"):
        first = lab.rates("warn")
        assert lab.rates("warn") == first
        assert [record.message for record in caplog.records] == ["mind this"]
        for how, said in {
            "raise": "ValueError: no",
            "abort": "SIGABRT: last words",
            "kill": "memory",
        }.items():
            with pytest.raises(MeasurementError, match=said):
                lab.rates(how)
        last, lab.deadline = lab.rates("warn"), 0
        with pytest.raises(OutOfTimeError):
            lab.rates("hang")
    assert not any(map(psutil.pid_exists, (first, last)))


def test_a_crash_that_does_not_repeat_costs_no_measurement(tmp_path, caplog):
    (once := tmp_path / "once").touch()
    with closing(Lab(Unruly)) as lab:
        assert lab.rates("warn") != lab.rates(once)
    assert "Repeating a measurement, since its process ended with status 1" in caplog.text


def test_the_child_ends_when_its_parent_is_killed_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "from llmctl.api.tuning.lab import Lab; from tests.api.tuning.unruly import Unruly\n"
        "lab = Lab(Unruly); print(lab.rates('warn'), flush=True); lab.rates('hang')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        os.kill(parent.pid, signal.SIGKILL)
        assert parent.stdout.read() == b""  # Only once every process that it started has ended.
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert not list(tmp_path.glob("llmctl-*"))


def test_weights_are_loaded_once_for_all_run_time_settings(tiny_llama, monkeypatch):
    loads, load = [], TorchBackend.__init__
    monkeypatch.setattr(TorchBackend, "__init__", lambda self, setup: loads.append(load(self, setup)))
    workbench, runs = Workbench(), []
    for changes in ([], ["bench.concurrency=2"], ["runtime.max_num_tokens=8"], ["runtime.max_batch_size=1"]):
        recipe = load_recipe(values={"model": tiny_llama, "backend": "torch"}, overrides=changes)
        runs.append(workbench.speed(recipe, Workload([[n] * 8 for n in range(4)], [2] * 4, recipe.bench))[1])
    assert len(loads) == 1
    assert [bool(run["start_s"]) for run in runs] == [True, False, True, True]
    assert [run["peak_batch"] for run in runs] == [4, 2, 2, 1]


def test_experts_are_borrowed_with_their_layer(tmp_path):
    plain, workbench = tiny_experts(tmp_path / "plain", "qwen3_moe", **WIDE), Workbench()
    recipe = load_recipe(values={"model": tiny_fp8(tmp_path / "fp8"), "backend": "torch"})
    texts = Texts("agreement", "", ["One story goes on for a while."], [], 64, str(plain))
    none, dense, both = (
        workbench.accuracy(recipe, texts, kept)["kl_divergence"] for kept in ([], [1], [0, 1])
    )
    assert (min(none, dense) > 1e-3, both) == (True, 0)
    assert workbench.layer_costs(recipe, texts)[0] == pytest.approx(dense)
