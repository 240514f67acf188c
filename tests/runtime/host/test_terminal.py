import unicodedata

from llmctl.runtime.host.terminal import printable


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2Jb\x9b1m\x07\rc\u202e\udc9b") == r"a\x1b[2Jb\x9b1m\x07\rc\u202e\udc9b"
    controls = "".join(chr(code) for code in range(0x3000) if unicodedata.category(chr(code)) == "Cc")
    assert {char for char in printable(controls) if not char.isprintable()} == {"\n", "\t"}


def test_ordinary_text_is_kept():
    text = "one\ttwo\r\nnaïve 日本語 שלום 👩\u200d💻 C:\\x1b\n"
    assert printable(text) == text
