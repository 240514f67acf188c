import pytest

from llmctl import LLM
from tests.lora_cases import KINDS, save_adapter
from tests.serve.servers import EXACT, running


@pytest.fixture(scope="session")
def adapter(tiny_llama, tmp_path_factory):
    return save_adapter(tiny_llama, tmp_path_factory.mktemp("served") / "adapter", **KINDS["all"])


@pytest.fixture(scope="session")
def server(tiny_llama, adapter, tmp_path_factory):
    """It holds 8 sequences in its batch, and 8 more in its queue."""
    flags = [
        "--model",
        tiny_llama,
        *EXACT,
        "--served-model-name",
        "tiny",
        "--lora",
        f"tuned={adapter.lora_path}",
    ]
    with running(
        tmp_path_factory.mktemp("server"), *flags, "--max-batch-size", 8, "--max-queue", 8
    ) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def llm(tiny_llama, tmp_path_factory):
    """The same model, with no server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        llm = LLM(tiny_llama, backend="torch", dtype="float32", max_batch_size=8)
    with llm:
        yield llm
