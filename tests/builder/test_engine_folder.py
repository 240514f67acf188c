"""Building, moving, damaging and rebuilding engine folders."""

import errno
import hashlib
import json
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from llmctl import LLM
from llmctl.builder import build_engine, child, rebuild_engine
from llmctl.builder.weight_check import require_finite
from llmctl.cli.app import app
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.artifact.choice import obstacle
from llmctl.runtime.engine import Engine
from llmctl.runtime.engine.diagnosis import describe_engine
from llmctl.runtime.scheduler.params import SamplingParams
from tests.engine_cases import PROMPTS, recipe_for
from tests.tiny_models import reference_greedy, reference_model

pytest.importorskip("tensorrt_rtx")

PLAN, WEIGHTS = "plans/segment_001.plan", "checkpoint/model.safetensors"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit_manifest(engine, change):
    path = engine.folder / "manifest.json"
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def test_the_manifest_describes_every_file(engine):
    manifest = json.loads((engine.folder / "manifest.json").read_text())
    files = {path.as_posix(): data for path, data in contents(engine.folder).items() if len(path.parts) > 1}
    assert {name: entry["sha256"] for name, entry in manifest["files"].items()} == {
        name: hashlib.sha256(data).hexdigest() for name, data in files.items()
    }
    assert {PLAN, WEIGHTS, "checkpoint/tokenizer.json"} <= set(files)
    assert (manifest["format_version"], manifest["targets"]) == (2, ["sm89"])
    assert manifest["versions"]["tensorrt-rtx"] == manifest["plans"]["version"]
    assert manifest["recipe"]["build"]["max_num_tokens"] == 128


def test_an_engine_outlives_its_model_and_can_be_moved(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "model")
    (source / "calibration.json").write_text('{"dataset": "self"}')
    (source / "pytorch_model.bin").write_text("a pickle")
    (source / "modeling.py").write_text("code")
    build_engine(recipe_for(source, backend="torch", dtype="float32"), source, tmp_path / "built")
    shutil.rmtree(source)
    engine = Engine.open((tmp_path / "built").rename(tmp_path / "moved"))
    assert engine.manifest.calibration == {"dataset": "self"}
    assert not [name for name in engine.manifest.files if name.endswith((".bin", ".py", ".plan"))]
    executor = engine.start()
    request = executor.submit(PROMPTS[0], SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
    while executor.has_work:
        executor.step()
    assert request.outputs[0].token_ids == reference_greedy(reference_model(tiny_llama), PROMPTS[0], 4)


@pytest.mark.parametrize("name", [PLAN, WEIGHTS, "checkpoint/config.json"])
@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (flip_last_byte, "altered"),
    ],
)
def test_a_damaged_file_is_named(name, damage, word, engine):
    damage(engine.folder / name)
    with pytest.raises(InputError, match=f"{name} is {word}"):
        describe_engine(engine.folder)


@pytest.mark.parametrize(
    "name", ["../outside", "plans/../../outside", "/outside", "..\\outside", "C:outside", ""]
)
def test_a_manifest_cannot_point_outside(name, engine):
    edit_manifest(engine, lambda values: values["files"].update({name: values["files"][PLAN]}))
    with pytest.raises(InputError, match="not a path inside"):
        Engine.open(engine.folder)


def test_a_link_cannot_lead_outside(engine, tmp_path):
    (engine.folder / PLAN).symlink_to((engine.folder / PLAN).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="leads out of"):
        Engine.open(engine.folder)


@pytest.mark.parametrize("name", [WEIGHTS, PLAN])
def test_a_file_that_the_manifest_does_not_list_is_named(name, engine):
    edit_manifest(engine, lambda values: values["files"].pop(name))
    with pytest.raises(InputError, match=f"{name} is not in the manifest"):
        Engine.open(engine.folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format_version": 3, "recipe": "of a new kind"}, "format_version 3.*upgrade llmctl"),
        ({"format_version": "1"}, "not an engine's manifest"),
        ({"files": []}, "manifest.json: files"),
    ],
)
def test_a_manifest_that_is_not_understood_is_refused(values, message, engine):
    edit_manifest(engine, lambda old: old.update(values))
    with pytest.raises(InputError, match=message):
        Engine.open(engine.folder)


def test_the_command_in_the_message_rebuilds_for_this_gpu(engine, pretend):
    gpu, weights = pretend("sm120"), (engine.folder / WEIGHTS).read_bytes()
    (engine.folder / PLAN).write_text("cut")
    message = obstacle(engine.manifest.plans, gpu, "auto", engine.rebuild_command)
    result = CliRunner().invoke(app, shlex.split(message.split("`")[1])[1:])
    assert result.exit_code == 0, result.exception
    rebuilt = Engine.open(engine.folder)
    rebuilt.verify()
    assert obstacle(rebuilt.manifest.plans, gpu, "auto", "") is None
    assert (engine.folder / WEIGHTS).read_bytes() == weights


@pytest.mark.parametrize(("key", "value"), [("targets", ["sm120"]), ("plugins", [{"name": "soft_cap"}])])
def test_what_is_fixed_in_an_engine_is_not_silently_ignored(key, value, engine):
    recipe = engine.recipe
    setattr(recipe.build, key, value)
    with pytest.raises(InputError, match=f"build.{key} is fixed"):
        engine.start(recipe)


def test_rebuilding_blesses_no_altered_checkpoint_and_no_other_model(engine):
    with pytest.raises(InputError, match="to change `model`"):
        rebuild_engine(engine, engine.recipe.model_copy(update={"model": "another"}))
    flip_last_byte(engine.folder / WEIGHTS)
    with pytest.raises(InputError, match=f"{WEIGHTS} is altered"):
        rebuild_engine(engine)


@pytest.mark.parametrize(
    ("signal", "words"), [("SIGTERM", "ended by SIGTERM"), ("SIGKILL", "lack of memory")]
)
def test_a_crash_is_an_error_with_the_log_and_leaves_the_engine(
    signal, words, engine, monkeypatch, llmctl_home
):
    crash = f"import signal, sys; print('last words', file=sys.stderr); signal.raise_signal(signal.{signal})"
    monkeypatch.setattr(child, "COMMAND", [sys.executable, "-c", crash])
    before = contents(engine.folder)
    with pytest.raises(LlmctlError, match=f"(?s){words}.*last words"):
        rebuild_engine(engine)
    assert contents(engine.folder) == before
    assert [log.read_text() for log in (llmctl_home / "logs").iterdir()] == ["last words\n"]
    assert not list(engine.folder.parent.glob(".engine*"))


def test_a_full_disk_leaves_the_engine(engine, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(engine.folder)
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(LlmctlError, match="No space left"):
        rebuild_engine(engine)
    assert contents(engine.folder) == before


def test_a_damaged_checkpoint_is_bad_input_under_its_own_name(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(tiny_llama / "model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
    save_file(tensors, source / "model.safetensors")
    for backend in ("tensorrt", "torch"):
        with pytest.raises(InputError, match=f"{source}/model.safetensors: model.norm.weight holds NaN"):
            build_engine(recipe_for(source, backend=backend), source, tmp_path / "engine")
    assert not (tmp_path / "engine").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_only_values_that_are_not_finite_are_refused(dtype, tmp_path):
    values, file = torch.zeros(1_100_000), tmp_path / "model.safetensors"
    values[:2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min])
    save_file({"a.weight": values.to(dtype), "mask": torch.tensor([-torch.inf])}, file)
    require_finite(file)
    for wrong in (torch.nan, -torch.nan) if dtype.itemsize == 1 else (torch.nan, torch.inf, -torch.inf):
        values[-1] = wrong
        save_file({"a.weight": values.to(dtype), "0.bias": torch.ones(3)}, file)
        with pytest.raises(InputError, match=r"a\.weight holds NaN"):
            require_finite(file)
    file.write_bytes(file.read_bytes()[:-1001])
    with pytest.raises(InputError, match="is damaged"):
        require_finite(file)


def test_a_folder_of_the_users_is_not_overwritten(engine, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.tex").write_text("years")
    with pytest.raises(InputError, match=r"thesis\.tex"):
        rebuild_engine(engine, output=tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["thesis.tex"]


def test_lower_limits_apply_and_leave_the_engines_own(engine, tmp_path):
    recipe = engine.recipe
    recipe.backend, recipe.runtime.max_batch_size = "torch", 2
    assert engine.start(recipe).setup.limits.max_batch_size == 2
    with LLM(model=str(engine.folder), backend="torch", max_batch_size=2) as llm:
        llm.save(tmp_path / "saved")
    for same in (engine, Engine.open(tmp_path / "saved")):
        assert same.recipe.build.max_batch_size == 8


@pytest.mark.parametrize("section", ["build", "runtime"])
@pytest.mark.parametrize(
    ("key", "most"), [("max_batch_size", 8), ("max_num_tokens", 128), ("max_seq_len", 256)]
)
def test_higher_limits_are_refused_with_both_values(section, key, most, engine):
    recipe = engine.recipe
    setattr(getattr(recipe, section), key, 300)
    with pytest.raises(InputError, match=f"{section}.{key} is 300.*at most {most}"):
        engine.start(recipe)


def test_a_wider_beam_than_the_engines_is_refused(engine):
    recipe = engine.recipe
    recipe.build.max_beam_width = 4
    with pytest.raises(InputError, match=r"build\.max_beam_width is 4.*at most 1"):
        engine.start(recipe)
