import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, os.cpu_count() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("heavy") and "heavy" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs only with -m heavy"))
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each full collection would otherwise walk all that earlier modules imported, which takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def llmctl_home(tmp_path, monkeypatch):
    home = tmp_path / "llmctl-home"
    monkeypatch.setenv("LLMCTL_HOME", str(home))
    return home


@pytest.fixture(scope="session")
def smollm():
    """A folder that holds SmolLM2-135M-Instruct."""
    if folder := os.environ.get("LLMCTL_TEST_MODEL"):
        return Path(folder)
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors", "merges.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder that holds a tiny random Llama and its tokenizer. Do not change it."""
    from tests.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))
