import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl import InputError
from llmctl.runtime.text.tokenizer import load_tokenizer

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
