import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from llmctl import InputError
from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.tokenizer import load_tokenizer

CONVERSATION = [{"role": "user", "content": "Ça va? 12345"}, {"role": "assistant", "content": "Oui"}] * 2
TEXTS = st.text("ab é€😀\n", max_size=20)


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


@given(st.text() | st.text("01 \nab</s>"))
def test_ids_and_text_are_those_of_transformers(pair, text):
    ours, theirs = pair
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_chat_has_the_ids_of_transformers(pair):
    ours, theirs = pair
    expected = theirs.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
    assert ours.chat(CONVERSATION) == expected


def test_a_templates_refusal_is_an_input_error(sentencepiece_folder):
    with pytest.raises(InputError, match="no tools"):
        load_tokenizer(sentencepiece_folder).chat([{"role": "tool", "content": ""}])


def test_a_second_start_imports_no_transformers(tiny_llama):
    expected = load_tokenizer(tiny_llama).chat(CONVERSATION)
    code = (
        "import pathlib, sys; from llmctl.runtime.text.tokenizer import load_tokenizer\n"
        f"print(load_tokenizer(pathlib.Path(sys.argv[1])).chat({CONVERSATION}))\n"
        "assert 'transformers' not in sys.modules"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code, tiny_llama])) == expected


def test_remote_code_runs_only_when_trusted(tiny_llama, tmp_path):
    folder, flag = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(flag)!r}, 'w').close()\n"
        "class Custom(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="trust_remote_code"):
        load_tokenizer(folder)
    assert not flag.exists()
    assert load_tokenizer(folder, trust_remote_code=True).encode("hi") == load_tokenizer(tiny_llama).encode(
        "hi"
    )
    assert flag.exists()


def test_a_folder_without_a_tokenizer_has_none(tmp_path):
    assert load_tokenizer(tmp_path) is None


@given(TEXTS, TEXTS, st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3), st.data())
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(pair, start, rest, stops, data):
    tokenizer, theirs = pair
    prompt, whole = tokenizer.encode("b" + start + "\n"), tokenizer.encode("b" + start + "\n" + rest)
    if whole[: len(prompt)] != prompt:
        return
    new = whole[len(prompt) :]
    new.insert(data.draw(st.integers(0, len(new))), theirs.eos_token_id)
    ends = [(rest.find(stop) + len(stop), rest.find(stop)) for stop in stops if stop in rest]
    expected = rest[: min(ends)[1]] if ends else rest

    detokenizer, stopped = Detokenizer(tokenizer, prompt, tuple(stops)), False
    for token in new:
        stopped = detokenizer.push(token)
        assert expected.startswith(detokenizer.text)
    detokenizer.finish()
    assert (detokenizer.text, stopped) == (expected, bool(ends))


@given(st.lists(st.integers(0, 271), max_size=30), st.lists(st.integers(0, 271), max_size=30))
def test_bytes_that_are_no_text_stream_as_they_decode(byte_level, prompt, ids):
    detokenizer = Detokenizer(byte_level, prompt, ())
    for token in ids:
        detokenizer.push(token)
    detokenizer.finish()
    assert detokenizer.text == byte_level.decode(ids)


@pytest.fixture(scope="module")
def byte_level(tiny_llama, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMCTL_HOME", str(tmp_path_factory.mktemp("home")))
        return load_tokenizer(tiny_llama)
