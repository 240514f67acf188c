import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmctl.recipes.encoding import encoding_of

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(texts, st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
def test_any_text_with_a_mark_is_read_without_it(text, encoding):
    raw = f"\ufeff{text}".encode(encoding)
    assert raw.decode(encoding_of(raw[:4])) == text


@given(texts)
def test_any_utf8_is_read_as_utf8(text):
    assert encoding_of(text.encode()) == "utf-8"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["a", "2+2=\n", '{"input_ids": [1, 22, 333]}', "# 你好\n"])
def test_a_wide_encoding_needs_no_mark(text, encoding):
    assert encoding_of(text.encode(encoding)) == encoding


def test_a_legacy_code_page_is_not_guessed():
    raw = "café".encode("cp1252")
    with pytest.raises(UnicodeDecodeError):
        raw.decode(encoding_of(raw))
