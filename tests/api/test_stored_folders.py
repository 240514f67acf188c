"""Folders that llmctl wrote are verified before use, remembered by `build`, and pruned."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llmctl import LLM, InputError, load_recipe
from llmctl.api import cache, pipeline
from llmctl.builder import child
from llmctl.cli.app import app
from llmctl.runtime.engine import Engine
from llmctl.runtime.host import digests, staging, store

WEIGHTS = "checkpoint/model.safetensors"
GATE = "bench --isl 4 --osl 2 --num-requests 1 --require output_tokens_per_s>=0"


@pytest.fixture
def cli(tiny_llama, tmp_path, monkeypatch):
    """Runs a command as if in a new process, in a folder that holds r.yaml."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("r.yaml").write_text(f"model: {tiny_llama}\nbackend: torch\n")

    def invoke(line, status=0):
        digests._hashed.clear()
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def read(monkeypatch):
    """The paths of the files that are hashed."""
    paths, file_digest = [], store.file_digest
    monkeypatch.setattr(store, "file_digest", lambda path: paths.append(path) or file_digest(path))
    return paths


def rewrite(path, change):
    """Change a file's bytes, and keep its size, inode and mtime."""
    before = Path(path).stat()
    Path(path).write_bytes(change(Path(path).read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flipped(data):
    return data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]


def zeroed(data):
    return bytes(len(data))


def make_cache_read_only(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(store, "replacing", refuse)
    monkeypatch.setattr(cache, "_lock", refuse)


@pytest.mark.parametrize("read_only_cache", [False, True])
@pytest.mark.parametrize("damage", [flipped, zeroed])
def test_damage_to_any_file_of_an_engine_is_refused(damage, read_only_cache, cli, monkeypatch):
    cli("build -r r.yaml --output e")
    if read_only_cache:
        make_cache_read_only(monkeypatch)
    for name in Engine.open(Path("e")).manifest.files:
        whole = Path("e", name).read_bytes()
        rewrite(f"e/{name}", damage)
        assert f"{name} is altered" in cli("run --engine e Hello", status=2).stderr
        Path("e", name).write_bytes(whole)
    cli("run --engine e --max-tokens 1 Hello")


def test_an_engine_that_changes_after_it_was_opened_is_neither_started_nor_copied(cli):
    cli("build -r r.yaml --output e")
    engine = Engine.open(Path("e"))
    rewrite(f"e/{WEIGHTS}", flipped)
    for use in (engine.start, lambda: pipeline.save_engine(engine, engine.recipe, Path("copy"))):
        with pytest.raises(InputError, match="is altered"):
            use()


def test_a_file_is_hashed_once_for_each_copy_and_again_when_it_changes(cli, read, tiny_llama):
    def weights_read_by(line):
        read.clear()
        cli(line)
        return sum(path.suffix == ".safetensors" and path.parent != tiny_llama for path in read)

    run = "run --max-tokens 1 Hello --engine"
    assert weights_read_by("build -r r.yaml") == 1
    assert weights_read_by("build -r r.yaml --output e") == 1
    assert weights_read_by("build -r r.yaml --output e") == weights_read_by(f"{run} e") == 0
    shutil.copytree("e", "copy")
    assert [weights_read_by(f"{run} copy") for _ in range(2)] == [1, 0]
    rewrite(f"copy/{WEIGHTS}", bytes)
    assert [weights_read_by(f"{run} copy") for _ in range(2)] == [1, 0]
    assert weights_read_by("inspect copy") == 1


def test_damage_that_only_inspect_can_see_is_refused_from_then_on(cli, monkeypatch):
    monkeypatch.setattr(digests, "_stamp", lambda status: str(status.st_ino))
    cli("build -r r.yaml --output e")
    rewrite(f"e/{WEIGHTS}", flipped)
    for line in ("inspect e", "run --engine e Hello"):
        assert "is altered" in cli(line, status=2).stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [("build", "checkpoint/tokenizer.json"), ("quantize --set weights=random", "tokenizer.json")],
)
def test_a_damaged_entry_of_the_cache_is_made_again(command, name, cli):
    file = Path(cli(f"{command} -r r.yaml").stdout.strip(), name)
    whole = file.read_bytes()
    rewrite(file, flipped)
    assert "is made again" in cli(f"{command} -r r.yaml").stderr
    assert file.read_bytes() == whole


@pytest.mark.parametrize(("command", "model"), [("quantize", "out"), ("build", "out/checkpoint")])
def test_a_checkpoint_of_ours_may_be_edited_but_not_damaged(command, model, cli):
    cli(f"{command} -r r.yaml --output out")
    (config := Path(model, "config.json")).write_text(json.dumps(json.loads(config.read_text())))
    assert "config.json has changed" in cli(f"build -r r.yaml --model {model}").stderr
    rewrite(f"{model}/model.safetensors", flipped)
    assert "model.safetensors is altered" in cli(f"build -r r.yaml --model {model}", status=2).stderr
    Path("out", store.MARKER).unlink()
    cli(f"build -r r.yaml --model {model}")


def test_no_way_of_writing_an_output_deletes_a_users_file(cli):
    cli("build -r r.yaml --output e")
    with LLM("e") as llm:
        Path("e/notes.txt").write_text("mine")
        assert not (llm.save("copy") / "notes.txt").exists()
        Path("e/notes.txt").rename("e/checkpoint/README.md")
        with pytest.raises(InputError, match=r"checkpoint/README\.md"):
            llm.save("e")
    for line in ("build -r r.yaml --output e", "quantize -r r.yaml --output e", "build --engine e"):
        assert "checkpoint/README.md" in cli(line, status=2).stderr
    assert Path("e/checkpoint/README.md").read_text() == "mine"


def test_an_edited_manifest_is_replaced_only_by_a_build_that_carries_the_edit(cli):
    cli("build -r r.yaml --output e")
    manifest = json.loads(Path("e/manifest.json").read_text())
    manifest["recipe"]["bench"]["isl"] = 77
    Path("e/manifest.json").write_text(json.dumps(manifest))
    assert "edited (manifest.json)" in cli("build -r r.yaml --output e", status=2).stderr
    cli("build --engine e")
    assert Engine.open(Path("e")).recipe.bench.isl == 77


def put_another_in_its_place():
    other = pipeline.engine_for(load_recipe("r.yaml", overrides=["build.max_batch_size=2"]))
    pipeline.save_engine(other, other.recipe, Path("e"))


@pytest.mark.parametrize(
    "mishap",
    [
        lambda: Path("e").rename("moved"),
        lambda: rewrite(f"e/{WEIGHTS}", flipped),
        put_another_in_its_place,
        lambda: next(store.home().glob("last-built/*")).write_text("{"),
    ],
    ids=["moved", "damaged", "replaced", "note damaged"],
)
def test_a_bare_bench_measures_nothing_in_place_of_the_last_build(mishap, cli):
    cli("build -r r.yaml --output e")
    mishap()
    assert "--engine, --recipe or --model" in cli(GATE, status=2).stderr


def test_a_bare_bench_knows_of_a_build_that_failed(cli):
    failing = "build -r r.yaml --set build.max_seq_len=99999"
    cli(failing, status=2)
    assert "did not finish" in cli(GATE, status=2).stderr
    cli("build -r r.yaml")
    assert "did not finish" not in cli(GATE).stderr
    cli(failing, status=2)
    assert "warning: the last build in this folder did not finish" in cli(GATE).stderr


def test_a_note_of_the_first_release_still_names_the_engine(cli, llmctl_home):
    cli("build -r r.yaml --output e")
    (note,) = llmctl_home.glob("last-built/*")
    note.write_text(json.dumps({"engine": os.path.abspath("e"), "recipe": load_recipe("r.yaml").to_dict()}))
    assert pipeline.last_built()[1].folder == Path("e").absolute()


def test_a_read_only_cache_gives_what_it_holds_and_refuses_the_rest(cli, monkeypatch):
    lines = ["build -r r.yaml", "quantize -r r.yaml --set weights=random"]
    folders = [cli(line).stdout for line in lines]
    make_cache_read_only(monkeypatch)
    assert [cli(line).stdout for line in lines] == folders
    assert "a bare `bench` will not find" in cli(lines[0]).stderr
    for line in ("build -r r.yaml --set dtype=float16", "cache prune --all"):
        assert "Read-only file system; set LLMCTL_HOME" in cli(line, status=2).stderr


def test_a_file_in_the_caches_place_is_bad_input(cli, llmctl_home):
    llmctl_home.write_text("")
    assert "set LLMCTL_HOME" in cli("build -r r.yaml", status=2).stderr
    assert cli("cache list").stdout == ""


def test_a_full_disk_in_the_compilers_process_is_bad_input(cli, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    code = f"raise RuntimeError('Error while serializing: {os.strerror(errno.ENOSPC)} (os error 28)')"
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", code])
    said = cli("build -r r.yaml --backend tensorrt", status=2).stderr
    assert "No space left on device; run `llmctl cache prune`" in said


def test_pruning_all_leaves_only_what_is_not_ours_and_the_note_of_the_last_build(cli, llmctl_home):
    os.mkdir("gone")
    os.chdir("gone")
    cli("build -r ../r.yaml")
    os.chdir("..")
    os.rmdir("gone")
    cli("build -r r.yaml --set weights=random")
    cli("run -r r.yaml --max-tokens 1 Hello")
    child._describe("a crash", "its log")
    for name in (f"tensorrt/{store.value_digest(1)}/kernels", "digests/.llmctl-00.partial", "logs/mine.log"):
        store.remember(llmctl_home / name, "text")
    with staging.staged_folder(llmctl_home / "engines/mine"):
        pass

    def files():
        return sorted(str(path.relative_to(llmctl_home)) for path in llmctl_home.rglob("*") if path.is_file())

    before = files()
    cli("cache prune --all --dry-run")
    assert files() == before
    cli("cache prune --all")
    note = f"last-built/{store.value_digest(os.getcwd())}.json"
    assert files() == ["engines/mine/.llmctl", note, "logs/mine.log"]
    assert "no such engine folder" in cli(GATE, status=2).stderr
