import os

import pytest

from llmctl import InputError
from llmctl.runtime.host.files import MAX_JSON_DEPTH, expand_path, read_json, replacing


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested(MAX_JSON_DEPTH + 1), "nested too deeply"),
        ('{"a":' + "[" * 900 + "]" * 900 + "}", "nested too deeply"),
        ("[" * 200_000, "nested too deeply"),
        ('{"a":' + "9" * 5000 + "}", "5,000 digits"),
        ('{"a":' + "9" * 400 + "}", "400 digits"),
    ],
    ids=range(5),
)
def test_json_past_a_limit_is_refused_with_its_name(text, words, tmp_path):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=f"a.json: .*{words}"):
        read_json(path)


def test_json_within_the_limits_is_read(tmp_path):
    (path := tmp_path / "a.json").write_text(f'{{"long": {10**30}, "deep": {nested(MAX_JSON_DEPTH - 1)}}}')
    assert read_json(path)["long"] == 10**30


def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "a.json").symlink_to("gone")
    with pytest.raises(InputError, match="a link to gone"):
        read_json(tmp_path / "a.json", required=False)


def test_a_home_folder_is_expanded_or_named_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_path("~/x") == tmp_path / "x"
    with pytest.raises(InputError, match="no home folder for ~nouser;"):
        expand_path("~nouser/x")


def test_a_file_is_replaced_whole_through_a_link_with_the_usual_mode(tmp_path):
    (real := tmp_path / "real").write_text("old")
    (link := tmp_path / "link").symlink_to(real)
    mode = real.stat().st_mode
    with pytest.raises(OSError, match="full"), replacing(link) as partial:  # noqa: PT012
        partial.write_text("ha")
        raise OSError("full")
    assert real.read_text() == "old"
    with replacing(link) as partial:
        partial.write_text("new")
    assert (real.read_text(), real.stat().st_mode, link.is_symlink()) == ("new", mode, True)
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]
