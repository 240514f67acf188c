"""What earlier releases wrote still opens, whole.

Each folder of `stored/` is a format version, and is never edited. Its engines have a tiny shape with random
weights. Of the one with plans, only the JSON files are kept.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from llmctl import LLM, SamplingParams
from llmctl.bench import report
from llmctl.cli.app import app
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.artifact import manifest
from llmctl.runtime.artifact.program import Program, RunPlugin
from llmctl.runtime.backends.tensorrt.backend import PLUGINS
from llmctl.runtime.engine import Engine

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
each_version = pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)


def assert_holds(found, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == expected


def written(path):
    return json.loads(path.read_text())


def newest(stored, name):
    """A version has samples only of what it changed."""
    return [each / name for each in VERSIONS if each <= stored and (each / name).exists()][-1]


def test_the_current_versions_have_samples():
    assert {str(manifest.FORMAT_VERSION), str(report.FORMAT_VERSION)} <= {each.name for each in VERSIONS}


@each_version
def test_records_lose_nothing(stored):
    for name in ("engine", "with-plans"):
        found = manifest.Manifest.read(stored / name).model_dump(mode="json")
        assert_holds(found, written(stored / name / "manifest.json"))
    for name in ("bench.json", "eval.json"):
        assert_holds(report.read_report(newest(stored, name)), written(newest(stored, name)))
    folder = newest(stored, "calibrated")
    assert_holds(asdict(CalibrationRecord.read(folder)), written(folder / "calibration.json"))


@each_version
def test_a_programs_plugins_take_their_stored_fields(stored):
    program = Program.read(stored / "with-plans")
    assert_holds(program.model_dump(), written(stored / "with-plans/plans/program.json"))
    steps = [step for step in program.steps if isinstance(step, RunPlugin)]
    assert {step.plugin for step in steps} == {"paged_attention", "lora"}
    for step in steps:
        assert_holds(asdict(PLUGINS[step.plugin](**step.fields)), step.fields)


@each_version
def test_an_engine_runs_and_its_report_compares_with_a_new_one(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    engine, new = shutil.copytree(stored / "engine", tmp_path / "engine"), tmp_path / "new.json"
    Engine.open(engine).verify()
    with LLM(engine) as llm:
        output = llm.generate([5, 9, 200], SamplingParams(max_tokens=4, ignore_eos=True))
    assert output.outputs[0].token_ids == written(stored / "tokens.json")
    assert CliRunner().invoke(app, ["bench", "--engine", str(engine), "--report", str(new)]).exit_code == 0
    assert_holds(written(new)["workload"], written(newest(stored, "bench.json"))["workload"])
    assert written(new).keys() >= written(newest(stored, "bench.json")).keys()
    result = CliRunner().invoke(app, ["compare", str(newest(stored, "bench.json")), str(new), "--json"])
    assert json.loads(result.stdout)["kind"] == "compare"
