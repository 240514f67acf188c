import functools
import shutil

import pytest

from llmctl.builder import build_engine
from llmctl.runtime.engine import Engine
from llmctl.runtime.host import machine
from tests.engine_cases import recipe_for, tiny_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, by family and `fp8`. Do not change it."""

    @functools.cache
    def make(family="llama", fp8=False):
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, fp8=fp8)

    return make


@pytest.fixture(scope="session")
def built(checkpoints, tmp_path_factory):
    source, folder = checkpoints("llama", True), tmp_path_factory.mktemp("built")
    recipe = recipe_for(source, {"targets": ["sm89"], "library": "tensorrt-rtx"}, dtype="float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(folder / "home"))
        return build_engine(recipe, source, folder / "engine")


@pytest.fixture
def engine(built, tmp_path):
    """A tiny FP8 engine with real plans for sm89, moved away from where it was built."""
    return Engine.open(shutil.copytree(built.folder, tmp_path / "engine"))


@pytest.fixture
def pretend(monkeypatch):
    """Pretend that this machine has the given GPU, and these TensorRT releases."""
    real = machine.version_of

    def apply(target=None, **releases):
        gpu = machine.Gpu("Some GPU", target, 2**34, "13.0") if target else None
        releases = {"tensorrt": None, **{name.replace("_", "-"): v for name, v in releases.items()}}
        monkeypatch.setattr(machine, "find_gpu", lambda: gpu)
        monkeypatch.setattr(machine, "version_of", lambda name: releases.get(name, real(name)))
        return gpu

    return apply
