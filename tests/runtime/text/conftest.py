import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from llmctl.runtime.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """Llama 2's kind: a space belongs to the next word, and rare characters fall back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    tokenizer = LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("▁", "a"), ("a", "b")],
        add_bos_token=True,
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}{{ raise_exception('no tools') }}"
        "{% endif %}{% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=["tiny_llama", "sentencepiece_folder", pytest.param("smollm", marks=pytest.mark.real_model)],
)
def pair(request, tmp_path_factory):
    """Our tokenizer as a second start loads it, and that of `transformers`."""
    folder = request.getfixturevalue(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        load_tokenizer(folder)
        return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def byte_level(tiny_llama, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        return load_tokenizer(tiny_llama)
