import pytest

from llmctl import InputError
from llmctl.quant.samples import dataset_samples
from llmctl.runtime.text.tokenizer import load_tokenizer


def test_texts_that_cannot_be_calibrated_on_are_named(tiny_llama, tmp_path, caplog):
    tokenizer, file = load_tokenizer(tiny_llama), tmp_path / "a.txt"
    file.write_text("a\nlong enough\nb <|user|>")
    assert dataset_samples(str(file), tokenizer, 1, 4, 257) == [tokenizer.encode("long")]
    assert "a.txt:1" in caplog.text
    with pytest.raises(InputError, match=r"a\.txt:3: the text holds '<\|user\|>', whose id 257"):
        dataset_samples(str(file), tokenizer, 2, 4, 257)
