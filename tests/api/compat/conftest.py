import pytest

from llmctl import LLM
from tests.tiny_models import byte_tokenizer, reference_greedy, reference_model


@pytest.fixture(scope="session")
def reference(tiny_llama):
    return reference_model(tiny_llama)


@pytest.fixture(scope="session")
def greedy(reference):
    """The tokens with which `transformers` continues a text."""
    return lambda prompt, count=8: reference_greedy(reference, byte_tokenizer().encode(prompt), count)


@pytest.fixture(scope="module")
def llm(tiny_llama, tmp_path_factory):
    """Long prompts take it several steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        options = {"max_num_tokens": 16, "max_seq_len": 128, "max_batch_size": 8, "max_beam_width": 3}
        with LLM(tiny_llama, backend="torch", enable_chunked_prefill=True, **options) as llm:
            yield llm
