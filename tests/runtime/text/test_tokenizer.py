import base64
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from llmctl import InputError
from llmctl.runtime.text.tokenizer import load_tokenizer
from tests.tiny_models import EOS, byte_tokenizer

CONVERSATION = [{"role": "user", "content": "Ça va? 12345"}, {"role": "assistant", "content": "Oui"}] * 2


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


def test_the_end_token_is_that_of_transformers(pair):
    assert pair[0].eos_token_id == pair[1].eos_token_id is not None


@given(st.lists(st.sampled_from(["ab", " a", "é", " " * 40, "\n", "12"]), min_size=1), st.integers(1, 300))
def test_the_start_of_a_long_text_has_the_ids_of_the_whole(pair, pieces, limit):
    text = "".join(pieces) * (4000 // len("".join(pieces)) + 1)
    assert pair[0].encode(text, limit=limit) == pair[1].encode(text)[:limit]


def test_only_the_start_of_a_huge_text_is_tokenized(pair):
    huge = "ab " * 2**23
    assert pair[0].encode(huge, limit=5) == pair[1].encode(huge[:99])[:5]
    with pytest.raises(InputError, match="characters"):
        pair[0].encode(huge)


def test_a_tokenizer_that_is_only_a_sentencepiece_model(tmp_path):
    sentences, text = iter(["the quick brown fox jumps over the lazy dog"] * 9), "the fox é  dog"
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, remove_extra_whitespaces=False, **options
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    ours = load_tokenizer(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert ours.encode(text, add_special_tokens=False) == theirs.encode(text)
    assert ours.eos_token_id == theirs.eos_id()


def test_special_tokens_are_split_if_the_config_says_so(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"split_special_tokens": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("<|end|>")
    assert load_tokenizer(tmp_path).encode("<|end|>") == expected != [EOS]


def test_mistral_common_formats_chats_where_it_is_installed(tmp_path):
    pytest.importorskip("mistral_common")
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    tekken = {"config": {"pattern": r"\s*\S+|\s+", "version": "v3", **sizes}, "vocab": vocabulary}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
    expected = theirs.apply_chat_template(CONVERSATION[:3], tools=tools, return_dict=False)
    assert ours.chat(CONVERSATION[:3], tools=tools) == expected
    assert (ours.has_chat_template, ours.eos_token_id, ours.decode([999])) == (True, 2, "")
