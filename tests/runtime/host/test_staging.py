import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmctl import InputError, LlmctlError
from llmctl.runtime.host import staging, store


def publish(target, text):
    with staging.staged_folder(target) as folder:
        for name in ("a", "b"):
            (folder / name).write_text(text)


def content(target):
    return {file.name: file.read_text() for file in target.iterdir() if file.name != store.MARKER}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_of_ours_is_replaced_and_nothing_is_left_beside_it(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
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
        with staging.staged_folder(target):
            target.mkdir()
            (target / "notes.txt").write_text("mine")

    with pytest.raises(InputError, match=r"notes\.txt"):
        write_while_the_user_does(tmp_path / "out")
    assert content(tmp_path / "out") == {"notes.txt": "mine"}


def test_a_full_disk_leaves_the_earlier_folder(tmp_path):
    publish(tmp_path / "out", "old")
    with pytest.raises(InputError, match="No space"), staging.staged_folder(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert content(tmp_path / "out") == {"a": "old", "b": "old"}


def test_a_killed_writer_leaves_the_earlier_folder_and_is_cleaned_up_after(tmp_path):
    target = tmp_path / "parent/out"
    publish(target, "old")
    code = (
        "import os, pathlib, sys; from llmctl.runtime.host import staging\n"
        "with staging.staged_folder(pathlib.Path(sys.argv[1])) as f: (f / 'a').write_text('h'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, target]).returncode == 9
    assert content(target) == {"a": "old", "b": "old"}
    assert len(list(target.parent.iterdir())) == 2
    publish(target, "new")
    assert list(target.parent.iterdir()) == [target]


def test_racing_writers_never_mix(tmp_path):
    target = tmp_path / "parent/out"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, [target] * 100, map(str, range(100))))
    found = content(target)
    assert found["a"] == found["b"]
    assert list(target.parent.iterdir()) == [target]


def old_engine(folder):
    """As the first release wrote it: the marker has top-level names, and the manifest the digests."""
    (folder / "checkpoint").mkdir(parents=True)
    (config := folder / "checkpoint/config.json").write_text("{}")
    files = {"checkpoint/config.json": {"size": 2, "sha256": store.file_digest(config)}}
    (folder / store.MARKER).write_text("checkpoint\nmanifest.json\n")
    (folder / "manifest.json").write_text(json.dumps({"files": files}))


def new_engine(folder):
    with staging.staged_folder(folder) as staged:
        (staged / "checkpoint").mkdir()
        (staged / "checkpoint/config.json").write_text("{}")


def link_in_place_of(path):
    path.symlink_to(path.rename(path.parents[1] / f"../{path.name}.mine"))


def nest(folder):
    (folder / "checkpoint/a/b").mkdir(parents=True)
    (folder / "checkpoint/a/b/.env").write_text("mine")


USERS_DOINGS = {
    "checkpoint/README.md": lambda folder: (folder / "checkpoint/README.md").write_text("mine"),
    "checkpoint/a/b/.env": nest,
    "checkpoint/empty": lambda folder: (folder / "checkpoint/empty").mkdir(),
    "checkpoint/dangling": lambda folder: (folder / "checkpoint/dangling").symlink_to("nowhere"),
    "write (checkpoint/config.json": lambda folder: link_in_place_of(folder / "checkpoint/config.json"),
    "edited (checkpoint/config.json": lambda folder: (folder / "checkpoint/config.json").write_text("[]"),
    "(checkpoint)": lambda folder: (folder / "checkpoint").symlink_to(
        (folder / "checkpoint").rename(folder.parent / "elsewhere")
    ),
}


@pytest.mark.parametrize("make", [old_engine, new_engine])
@pytest.mark.parametrize("named", USERS_DOINGS)
def test_what_a_user_did_at_any_depth_is_refused_by_name(make, named, tmp_path):
    make(tmp_path / "out")
    USERS_DOINGS[named](tmp_path / "out")
    before = sorted(tmp_path.glob("out/**/*"))
    with pytest.raises(InputError) as refusal:
        publish(tmp_path / "out", "new")
    assert named in str(refusal.value)
    assert sorted(tmp_path.glob("out/**/*")) == before


@pytest.mark.parametrize("make", [old_engine, new_engine])
@pytest.mark.parametrize("damage", [Path.touch, Path.unlink, lambda path: path.write_bytes(bytes(2))])
def test_litter_and_damage_that_holds_nothing_are_replaced(make, damage, tmp_path):
    make(out := tmp_path / "out")
    damage(out / "checkpoint/config.json")
    publish(out, "new")
    (out / "__pycache__").mkdir()
    for name in (".DS_Store", "__pycache__/a.pyc"):
        (out / name).write_text("litter")
    publish(out, "newer")
    assert content(out) == {"a": "newer", "b": "newer"}


def test_an_older_checkpoint_counts_as_edited_if_a_file_is_newer_than_its_marker(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("{}")
    (out / store.MARKER).write_text("config.json\n")
    assert staging.check_replaceable(out) == []
    os.utime(out / store.MARKER, (0, 0))
    with pytest.raises(InputError, match=r"edited \(config.json"):
        publish(out, "new")


def test_altered_weights_are_set_aside(tmp_path, caplog):
    with staging.staged_folder(out := tmp_path / "out") as staged:
        (staged / "model.safetensors").write_text("ours")
    (out / "model.safetensors").write_text("mine")
    publish(out, "new")
    (kept,) = tmp_path.glob("out.altered-*/model.safetensors")
    assert (kept.read_text(), str(kept.parent) in caplog.text) == ("mine", True)


def test_an_output_under_the_caches_folder_is_still_the_users(llmctl_home):
    publish(out := llmctl_home / "engines/mine", "old")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        publish(out, "new")


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (RuntimeError("I/O error: No space left on device (os error 28)"), 2, "No space.*free some space"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), 2, "quota"),
        (OSError(errno.EROFS, "Read-only file system"), 2, "Read-only"),
        (ConnectionResetError(errno.ECONNRESET, "reset"), 1, "was not written"),
    ],
)
def test_a_place_that_cannot_be_written_is_bad_input(error, status, words, tmp_path):
    with pytest.raises(LlmctlError, match=words) as failure, staging.staged_folder(tmp_path / "out"):
        raise error
    assert failure.value.exit_status == status


@pytest.mark.parametrize("name", ["file/out", "loop", "x" * 300], ids=["under a file", "loop", "too long"])
def test_a_path_that_can_never_be_a_folder_is_refused_before_the_work(name, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="can't be written"):
        staging.check_replaceable(tmp_path / name)
