"""Real plans on the GPU, for tiny models."""

import logging
import random
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llmctl.builder import build_engine
from llmctl.builder.compiler import Compiler, Range
from llmctl.builder.plans import PlanWriter
from llmctl.builder.segments import SegmentOps
from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.artifact.manifest import CHECKS, PLANS
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.tensorrt import plugin as tensorrt_plugin
from llmctl.runtime.backends.tensorrt.checks import Checks
from llmctl.runtime.backends.tensorrt.library import PlanError, load_library
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.warm_up import WarmUp
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.engine.tensorrt_start import tensorrt_factory
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.host import machine
from llmctl.runtime.host.progress import progress
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights.fp8 import widen
from tests.engine_cases import PROMPTS, recipe_for, setup_for, tiny_checkpoint
from tests.tiny_models import reference_greedy, reference_model
from tools import segments

pytestmark = pytest.mark.gpu


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds in this process, which saves a child's start-up for each test."""

    def run(family, fp8, dtype, library="tensorrt-rtx", keys=None, **options):
        pytest.importorskip(library.replace("-", "_"))
        folder = tmp_path / "model"
        source = family(folder) if callable(family) else tiny_checkpoint(folder, family, fp8=fp8)
        no_plugins = {"gemm_plugin": False, "gemm_swiglu_plugin": False}
        keys = {"library": library, "plugin_config": no_plugins, **(keys or {})}
        recipe = recipe_for(source, keys, backend="tensorrt", dtype=dtype, **options)

        def in_process(job):
            spec = SimpleNamespace(**job["plans"])
            PlanWriter(Path(job["folder"]), recipe, spec).write()

        monkeypatch.setattr("llmctl.builder.assemble.run_worker", in_process)
        return build_engine(recipe, source, tmp_path / "engine")

    return run


def load(engine):
    setup = setup_for(engine.checkpoint, getattr(torch, engine.manifest.plans.dtype), "cuda")
    return tensorrt_factory(engine, engine.manifest.plans, machine.find_gpu(), may_fall_back=False)(
        setup
    ), setup


def generate(executor, prompts):
    requests = [
        executor.submit(prompt, SamplingParams(max_tokens=4 + 3 * index, temperature=0, ignore_eos=True))
        for index, prompt in enumerate(prompts)
    ]
    while executor.has_work:
        executor.step()
    return [request.outputs[0].token_ids for request in requests]


def test_the_driver_and_torch_see_the_same_gpu():
    gpu, (major, minor) = machine.find_gpu(), torch.cuda.get_device_capability()
    assert (gpu.name, gpu.target) == (torch.cuda.get_device_name(), f"sm{major}{minor}")


@pytest.mark.parametrize(
    ("family", "fp8", "dtype", "limit"),
    [
        ("llama", True, "bfloat16", 0.2),
        ("qwen2", True, "float16", 0.15),
        ("gemma3_text", False, "bfloat16", 0.05),
        ("mistral", False, "float16", 0.01),
    ],
)
def test_plans_pass_their_probes_and_give_the_cpus_logits(family, fp8, dtype, limit, build, caplog):
    caplog.set_level(logging.INFO, "llmctl")
    engine = build(family, fp8, dtype)
    backend, setup = load(engine)
    assert "First run of these plans" in caplog.text
    cpu = setup_for(engine.checkpoint)
    expected = TorchBackend(cpu).forward(prompt_state(cpu, PROMPTS))
    assert logit_error(backend.forward(prompt_state(setup, PROMPTS)), expected) < limit


@pytest.mark.parametrize("library", ["tensorrt-rtx", "tensorrt"])
def test_graphs_and_eager_steps_give_the_tokens_of_transformers(library, build, tmp_path):
    """With `tensorrt` this is the single plan with its plugins inside."""
    executor = build("llama", False, "float32", library).start()
    assert executor.backend_name == "tensorrt"
    model, prompts = reference_model(tmp_path / "model"), [*PROMPTS, list(range(150)), [9] * 5]
    expected = [reference_greedy(model, prompt, 4 + 3 * index) for index, prompt in enumerate(prompts)]
    for _ in range(2):  # The second round replays graphs after eager steps of other sizes.
        assert generate(executor, prompts) == expected
    executor.close()


def test_plans_that_were_built_without_a_gpu_run_on_it(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "model", fp8=True)
    recipe = recipe_for(source, {"targets": [machine.find_gpu().target], "library": "tensorrt-rtx"})
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the child that compiles.
        engine = build_engine(recipe, source, tmp_path / "engine")
    (backend, setup), cpu = load(engine), setup_for(source)
    expected = TorchBackend(cpu).forward(prompt_state(cpu, PROMPTS))
    assert logit_error(backend.forward(prompt_state(setup, PROMPTS)), expected) < 0.2


def test_a_wrong_scale_in_a_real_plan_is_caught(build, monkeypatch):
    compile_graph = Compiler.compile

    def miscompile(self, graph, *args):
        if graph.name == "segment_001":
            node = next(node for node in graph.nodes if node.op_type == "DequantizeLinear")
            graph.weights[node.input[1]] *= 2
        compile_graph(self, graph, *args)

    monkeypatch.setattr(Compiler, "compile", miscompile)
    with pytest.raises(PlanError, match="wrong results"):
        load(build("llama", True, "bfloat16"))


def test_32_doubled_scales_are_caught_in_the_real_plans_that_hold_them(build, monkeypatch):
    compile_graph, pick = Compiler.compile, random.Random(0).choice

    def miscompile(self, graph, *args):
        scales = [node.input[1] for node in graph.nodes if node.op_type.endswith("uantizeLinear")]
        if graph.name != "segment_000":
            graph.weights[pick(scales)] *= 2
        compile_graph(self, graph, *args)

    monkeypatch.setattr(Compiler, "compile", miscompile)
    monkeypatch.setattr(PlanWriter, "_keep_kernels", lambda *_: None)
    engine = build(lambda folder: tiny_checkpoint(folder, fp8=True, num_hidden_layers=32), True, "float16")
    setup = setup_for(engine.checkpoint, torch.float16, "cuda")
    program, folder = Program.read(engine.folder), engine.folder / PLANS
    plans = Plans.of(load_library("tensorrt-rtx"), folder, program, setup.device)
    monkeypatch.setattr(Plans, "has_kernels", True)  # Compiling ahead needs a whole program.
    embedding = WeightReader(setup.checkpoint, setup.dtype, setup.device).embedding()
    checks, one_row = Checks.read(folder / CHECKS, setup.device), replace(setup.limits, max_num_tokens=1)
    verdicts = [
        WarmUp(program.model_copy(update={"steps": [step]}), plans, embedding, one_row)
        .run(checks, partial(progress, show=False))
        .passes
        for step in program.plans
    ]
    assert verdicts == [True] + [False] * 32


def test_a_graph_that_replays_wrongly_is_caught(build, monkeypatch):
    engine = build("llama", False, "float32")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.raises(LlmctlError, match="use_cuda_graph=false"):
        engine.start()


@pytest.mark.parametrize("plugins", [False, True])
def test_a_build_keeps_its_kernels_and_gemm_plugins_change_no_tokens(plugins, build, llmctl_home):
    keys = {"plugin_config": {"gemm_plugin": plugins, "gemm_swiglu_plugin": plugins}}
    engine, found = build("llama", False, "float32", keys=keys), []
    for backend in ("tensorrt", "torch"):
        with closing(engine.start(engine.recipe.model_copy(update={"backend": backend}))) as executor:
            found.append(generate(executor, [*PROMPTS, list(range(150))]))
    assert found[0] == found[1]
    assert "plans/kernels" in engine.manifest.files
    assert not list(llmctl_home.rglob("kernels"))


def test_loaded_plans_hold_their_weights_once(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    graphs = segments.whole_segments(segments.random_model(tmp_path, segments.SHAPE, 4), SegmentOps)
    paths = segments.compile_plans(graphs, Range(1, 16, 64), machine.find_gpu().target, tmp_path)
    library, device = load_library("tensorrt-rtx"), torch.device("cuda")
    first = Plans(library, paths[:1], device)  # Pays for what TensorRT takes once a process.
    free = torch.cuda.mem_get_info()[0]
    others = Plans(library, paths[1:], device)
    assert others.weight_bytes == pytest.approx(3 * first.weight_bytes, rel=0.01)
    assert free - torch.cuda.mem_get_info()[0] < 1.3 * others.weight_bytes


@pytest.mark.parametrize("fp8", [False, True])
def test_enqueue_works_on_raw_pointers_inside_a_cuda_graph(fp8, tmp_path):
    """A capture fails on any host wait. TensorRT-RTX has the plugin classes, though no plugin layer."""
    trt = pytest.importorskip("tensorrt" if machine.version_of("tensorrt") else "tensorrt_rtx")
    setup = setup_for(tiny_checkpoint(tmp_path, fp8=fp8), torch.bfloat16, "cuda")
    plugin = next(
        iter(WeightReader(setup.checkpoint, setup.dtype, setup.device).model().layers)
    ).mixer.attention
    plugin = replace(plugin, q_gain=1.0, k_gain=1.0, v_gain=1.0)
    state, expected_state = (
        prompt_state(setup, PROMPTS),
        prompt_state(setup_for(tmp_path, setup.dtype), PROMPTS),
    )
    source = torch.randn(sum(map(len, PROMPTS)), 128, generator=torch.Generator().manual_seed(0))
    source = source.to("cuda", setup.dtype)
    width, dtype = plugin.output(128, setup.dtype)
    x, (out, expected) = (
        source.clone(),
        (source.new_empty((len(source), width), dtype=dtype) for _ in range(2)),
    )
    for step in (state, expected_state):
        step["cache.0"].view(torch.uint8).zero_()
    expected = expected.cpu()
    plugin.reference(expected, source.cpu(), *(expected_state[name] for name in plugin.state))
    binding, names = (
        tensorrt_plugin._binding(trt)(plugin),
        {v: k for k, v in tensorrt_plugin.TORCH_TYPES.items()},
    )

    def enqueue():
        descs = [
            [SimpleNamespace(dims=trt.Dims(t.shape), type=getattr(trt.DataType, names[t.dtype]))]
            for t in (x, out)
        ]
        with tensorrt_plugin.step_state(state):
            binding.enqueue(
                *descs, [x.data_ptr()], [out.data_ptr()], 0, torch.cuda.current_stream().cuda_stream
            )

    enqueue()
    allocations, graph = torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.CUDAGraph()
    enqueue()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    with torch.cuda.graph(graph):
        enqueue()
    x.copy_(source)
    for tensor in (out, state["cache.0"]):
        tensor.view(torch.uint8).zero_()
    graph.replay()
    for got, want in ((out, expected), (state["cache.0"], expected_state["cache.0"])):
        assert (widen(got.cpu()) - widen(want)).norm() < (0.08 if fp8 else 0.02) * widen(want).norm()
