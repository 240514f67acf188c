import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmctl import InputError, LlmctlError
from llmctl.runtime.host import store


def publish(target, text):
    with store.staged_folder(target) as folder:
        for name in ("a", "b"):
            (folder / name).write_text(text)


def content(target):
    return {file.name: file.read_text() for file in target.iterdir() if file.name != store.MARKER}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_of_ours_is_replaced_and_nothing_is_left_beside_it(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(store, "_exchange", lambda first, second: False)
    target = tmp_path / "deep/out"
    publish(target, "old")
    publish(target, "new")
    assert content(target) == {"a": "new", "b": "new"}
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("ours_at_first", [False, True])
def test_a_users_file_is_never_lost(tmp_path, ours_at_first):
    target = tmp_path / "out"
    publish(target, "old") if ours_at_first else target.mkdir()
    (target / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        publish(target, "new")
    assert content(target)["notes.txt"] == "mine"


def test_a_folder_that_appears_during_the_work_is_kept(tmp_path):
    def write_while_the_user_does(target):
        with store.staged_folder(target):
            target.mkdir()
            (target / "notes.txt").write_text("mine")

    with pytest.raises(InputError, match=r"notes\.txt"):
        write_while_the_user_does(tmp_path / "out")
    assert content(tmp_path / "out") == {"notes.txt": "mine"}


def test_a_full_disk_leaves_the_earlier_folder(tmp_path):
    publish(tmp_path / "out", "old")
    with pytest.raises(LlmctlError, match="No space"), store.staged_folder(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert content(tmp_path / "out") == {"a": "old", "b": "old"}


def test_a_killed_writer_leaves_the_earlier_folder_and_is_cleaned_up_after(tmp_path):
    target = tmp_path / "out"
    publish(target, "old")
    code = (
        "import os, pathlib, sys; from llmctl.runtime.host import store\n"
        "with store.staged_folder(pathlib.Path(sys.argv[1])) as f: (f / 'a').write_text('half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, target]).returncode == 9
    assert content(target) == {"a": "old", "b": "old"}
    assert len(list(tmp_path.iterdir())) == 2
    publish(target, "new")
    assert list(tmp_path.iterdir()) == [target]


def test_racing_writers_never_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, [tmp_path / "out"] * 100, map(str, range(100))))
    found = content(tmp_path / "out")
    assert found["a"] == found["b"]
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
