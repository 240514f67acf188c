"""The check of an engine's plans on their first run, with ONNX Runtime standing in for the plans."""

import logging
import shutil

import pytest
import torch

from llmctl.builder import plans
from llmctl.builder.assemble import _list_files
from llmctl.builder.reference import make_probes
from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.manifest import PROBES
from llmctl.runtime.artifact.program import GRAPH_VERSION, Program
from llmctl.runtime.backends.tensorrt.library import PlanError
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine import tensorrt_start
from llmctl.runtime.executor.probes import Probes
from llmctl.runtime.host.machine import Gpu
from llmctl.runtime.weights.fp8 import widen_weights
from tests.engine_cases import FAMILIES, recipe_for, setup_for

stand_in = pytest.importorskip("tests.tensorrt_stand_in")

GPU = Gpu("Some GPU", "sm89", 2**34, "13.0")


@pytest.fixture
def load(engine, monkeypatch, caplog):
    """Loads the engine's plans. `spoil` may change the graphs that stand in for them."""
    caplog.set_level(logging.INFO, "llmctl")

    def run(*, spoil=lambda graphs: None, may_fall_back=False, gpu=GPU):
        caplog.clear()
        setup, library = (
            setup_for(engine.checkpoint),
            stand_in.StandInLibrary(monkeypatch, Program.read(engine.folder).max_rows),
        )
        graphs, _ = stand_in.record_segments(setup)
        spoil(graphs)
        for graph in graphs:
            library.models[(engine.folder / "plans" / f"{graph.name}.plan").read_bytes()] = graph.to_onnx()
        monkeypatch.setattr(tensorrt_start, "load_library", lambda name: library)
        return tensorrt_start.tensorrt_factory(
            engine, engine.manifest.plans, gpu, may_fall_back=may_fall_back
        )(setup)

    return run


def scaled(factor):
    def spoil(graphs):
        """Plant a wrong scale in one GEMM of one layer."""
        node = next(node for node in graphs[1].nodes if node.op_type == "DequantizeLinear")
        graphs[1].weights[node.input[1]] *= factor

    return spoil


def test_plans_are_checked_once_for_each_gpu(load, caplog):
    for gpu, checked in ((GPU, True), (GPU, False), (Gpu("Another", "sm89", 2**34, "13.0"), True)):
        assert load(gpu=gpu).name == "tensorrt"
        assert ("First run of these plans" in caplog.text) == checked


@pytest.mark.parametrize("factor", [2, 0.5, torch.nan])
def test_a_wrong_scale_fails_every_time(factor, load):
    for _ in range(2):
        with pytest.raises(
            PlanError, match=r"wrong results on Some GPU.*segment_001\.plan at .*llmctl build --engine"
        ):
            load(spoil=scaled(factor))


def test_an_engine_of_version_1_is_held_to_its_reference_logits(load, engine, caplog):
    limits = setup_for(engine.checkpoint).limits
    make_probes(engine.checkpoint, torch.float32, limits, False).write(engine.folder / PROBES)
    (engine.folder / "plans/checks.safetensors").unlink()
    engine.manifest.files = _list_files(engine.folder)
    with pytest.raises(PlanError, match=r"wrong results.* from the reference logits"):
        load(spoil=scaled(2))
    assert load().name == "tensorrt"
    assert "from the reference logits" in caplog.text


def test_a_build_on_its_target_keeps_the_kernels_so_that_a_first_start_compiles_none(
    load, engine, pretend, monkeypatch, tmp_path
):
    def write(spoil):
        graphs, _ = stand_in.record_segments(setup_for(engine.checkpoint))
        spoil(graphs)
        library = stand_in.StandInLibrary(monkeypatch, 136)
        library.models = {graph.name.encode(): graph.to_onnx() for graph in graphs}
        shutil.rmtree(engine.folder / "plans")
        with monkeypatch.context() as patch:
            patch.setattr(plans, "load_library", lambda name: library)
            patch.setattr(plans, "GPU", torch.device("cpu"))
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(
                plans.Compiler, "compile", lambda _, graph, ranges, path: path.write_text(graph.name)
            )
            return plans.PlanWriter(engine.folder, engine.recipe, engine.manifest.plans).write()

    pretend("sm89")
    (warning,) = write(scaled(2))
    assert "segment_001.plan" in warning
    assert not (engine.folder / "plans/kernels").exists()
    assert write(lambda graphs: None) == []
    engine.manifest.files = _list_files(engine.folder)
    assert load()._plans._library.compiled == []


@pytest.mark.parametrize(("spoil", "words"), [(scaled(2), "wrong results"), (list.pop, "could not load")])
def test_auto_moves_to_torch_loudly(spoil, words, load, caplog):
    assert load(spoil=spoil, may_fall_back=True).name == "torch"
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert words in warning.getMessage()


@pytest.mark.parametrize(("may_fall_back", "backend"), [(True, "torch"), (False, "tensorrt")])
def test_outdated_plans_still_run_with_a_warning(may_fall_back, backend, load, engine, caplog, monkeypatch):
    assert Program.read(engine.folder).graph_version == GRAPH_VERSION
    monkeypatch.setattr(tensorrt_start, "outdated", lambda program, setup: "misread something")
    assert load(may_fall_back=may_fall_back).name == backend
    assert "misread something; `llmctl build --engine" in caplog.text


def test_a_plan_altered_after_it_passed_never_reaches_tensorrt(load, engine):
    load()
    plan = engine.folder / "plans" / "segment_000.plan"
    plan.write_bytes(plan.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"segment_000\.plan is altered"):
        load()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_rounding_stays_within_the_tolerance(family, fp8, checkpoints, tmp_path):
    setup = setup_for(checkpoints(family, fp8), torch.bfloat16)
    make_probes(setup.checkpoint, torch.float32, setup.limits, False).write(tmp_path / "probes")
    probes = Probes.read(tmp_path / "probes")
    assert 0 < probes.error_of(TorchBackend(setup), setup) < probes.tolerance < (0.35 if fp8 else 0.06)


@pytest.mark.parametrize("build", [{"max_num_tokens": 1}, {"max_batch_size": 1}, {"max_seq_len": 2}])
def test_probes_fit_the_smallest_engines(build, checkpoints):
    checkpoint = setup_for(checkpoints()).checkpoint
    limits = Limits.resolve(checkpoint.config, recipe_for("m", build).build)
    probes = make_probes(checkpoint, torch.float32, limits, False)
    assert 0 < len(probes.logits) == sum(map(len, probes.prompts)) <= limits.max_num_tokens
    assert len(probes.prompts) <= limits.max_batch_size
    assert max(map(len, probes.prompts)) <= limits.max_seq_len


def test_every_finite_fp8_number_is_widened_exactly():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = numbers.float().isfinite()
    assert torch.equal(widen_weights(numbers, 1.0)[finite], numbers.float()[finite])
