"""Each rank's real plans are built. ONNX Runtime stands in for them, and threads for the ranks."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from llmctl.builder import build_engine
from llmctl.builder.reference import make_probes
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.sharded import with_whole_vocabulary
from llmctl.runtime.backends.tensorrt.library import PlanError
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.engine import tensorrt_start
from llmctl.runtime.engine.diagnosis import describe_engine
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.host.machine import RTX, Gpu
from llmctl.runtime.host.team import Team
from tests.engine_cases import PROMPTS, recipe_for, setup_for, tiny_checkpoint

stand_in = pytest.importorskip("tests.tensorrt_stand_in")

GPU = Gpu("Some GPU", "sm89", 2**34, "13.0")


class Threads(Team, threading.local):
    size, values, barrier = 2, [None, None], threading.Barrier(2, timeout=60)

    def gather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    source = tiny_checkpoint(folder / "model", "qwen2", fp8=True)
    build = {"targets": ["sm89"], "library": RTX, "tensor_parallel_size": 2}
    return build_engine(recipe_for(source, build, dtype="float32"), source, folder / "engine")


@pytest.fixture
def team(monkeypatch):
    team = Threads()
    monkeypatch.setattr(dist, "all_reduce", lambda x: x.copy_(sum(team.gather(x.clone()))))
    monkeypatch.setattr(
        "llmctl.runtime.backends.sharded.all_gather",
        lambda out, x: out.copy_(torch.cat(team.gather(x.clone()))),
    )
    return team


@pytest.fixture
def run(engine, team, monkeypatch, caplog):
    """Each rank's back end and logits. `spoil` may change the graphs that stand in for rank 1's plans."""
    caplog.set_level(logging.INFO, "llmctl")
    libraries = []
    monkeypatch.setattr(tensorrt_start, "load_library", lambda name: libraries[team.rank])

    def run_rank(rank, may_fall_back):
        team.rank, setup = rank, setup_for(engine.checkpoint.for_rank(rank, 2))
        make = tensorrt_start.tensorrt_factory(
            engine, engine.manifest.plans, GPU, may_fall_back=may_fall_back, team=team
        )
        backend = with_whole_vocabulary(make(setup), setup)
        return backend.name, backend.forward(prompt_state(setup, PROMPTS))

    def run_all(spoil=lambda graphs: None, may_fall_back=False):
        libraries[:] = [stand_in.StandInLibrary(monkeypatch, 136) for _ in range(2)]
        for part, library in zip(engine.checkpoint.split(2), libraries, strict=True):
            graphs, _ = stand_in.record_segments(setup_for(part))
            if part.shard.rank:
                spoil(graphs)
            for graph in graphs:
                plan = engine.folder / "plans" / f"{part.plan_prefix}{graph.name}.plan"
                library.models[plan.read_bytes()] = graph.to_onnx()
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run_rank, range(2), [may_fall_back] * 2))

    return run_all


def wrong_scale(graphs):
    node = next(node for node in graphs[2].nodes if node.op_type == "DequantizeLinear")
    graphs[2].weights[node.input[1]] *= 3


def test_the_ranks_plans_pass_their_probes_and_give_one_ranks_logits(run, engine, caplog):
    setup = setup_for(engine.checkpoint)
    expected = TorchBackend(setup).forward(prompt_state(setup, PROMPTS))
    for checked in (True, False):
        caplog.clear()
        for name, logits in run():
            assert name == "tensorrt"
            assert logit_error(logits, expected) < 0.01
        assert ("First run of these plans" in caplog.text) == checked


@pytest.mark.parametrize(
    ("spoil", "words"), [(wrong_scale, "wrong results.* rank1-segment_002"), (list.pop, "load .*rank1-")]
)
def test_one_ranks_bad_plan_fails_all_or_moves_all_to_torch(spoil, words, run):
    with pytest.raises(PlanError, match=words):
        run(spoil)
    assert [name for name, _ in run(spoil, may_fall_back=True)] == ["torch", "torch"]


@pytest.mark.parametrize("fp8", [False, True])
def test_sums_in_bfloat16_stay_within_the_probes_tolerance(fp8, team, tmp_path):
    whole = setup_for(tiny_checkpoint(tmp_path, fp8=fp8), torch.bfloat16)
    probes = make_probes(whole.checkpoint, whole.dtype, whole.limits, False)

    def error_of(rank):
        team.rank, setup = rank, setup_for(whole.checkpoint.for_rank(rank, 2), whole.dtype)
        return probes.error_of(with_whole_vocabulary(TorchBackend(setup), setup), setup)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(error_of, range(2))
    assert 0 < first == second < probes.tolerance


def test_inspect_counts_each_ranks_plans(engine):
    plans = describe_engine(engine.folder)["plans"]
    assert (plans["count"], plans["ranks"]) == (2 * len(Program.read(engine.folder, "rank1-").plans), 2)


def test_plans_run_at_their_own_size_only(engine):
    assert engine.choose_backend(engine.recipe, GPU).backend == "tensorrt"
    other = load_recipe(engine.recipe, values={"build.tensor_parallel_size": 4})
    assert engine.choose_backend(other, GPU).backend == "torch"
    with pytest.raises(InputError, match=r"of 2, not 4; .* --set build.tensor_parallel_size=4"):
        engine.choose_backend(other.model_copy(update={"backend": "tensorrt"}), GPU)
