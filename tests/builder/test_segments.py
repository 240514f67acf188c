"""The recorded segments, run through the `tensorrt` back end with ONNX Runtime standing in for plans."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llmctl import InputError
from llmctl.builder import build_engine
from llmctl.builder.compiler import Compiler, Range
from llmctl.builder.segments import SegmentOps
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.tensorrt.backend import TensorRTBackend
from llmctl.runtime.backends.tensorrt.library import PlanError
from llmctl.runtime.backends.tensorrt.padding import padded_rows
from llmctl.runtime.backends.tensorrt.warm_up import WarmUp
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.host.progress import progress
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.scheduler.params import SamplingParams
from tests.engine_cases import FAMILIES, PROMPTS, recipe_for, setup_for, tiny_checkpoint
from tests.lora_cases import assert_same_tokens_as_torch
from tests.tiny_models import reference_greedy, reference_model

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")
stand_in = pytest.importorskip("tests.tensorrt_stand_in")


def logits_of(backend, setup):
    return backend.forward(prompt_state(setup, PROMPTS))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_segments_give_the_torch_back_ends_logits(family, fp8, checkpoints, tmp_path, monkeypatch):
    setup = setup_for(checkpoints(family, fp8))
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch)
    prompts = [list(range(start, start + 12)) for start in range(1, 240, 30)]
    logits, expected = (each.forward(prompt_state(setup, prompts)) for each in (backend, TorchBackend(setup)))
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    # A value half way between two FP8 numbers may go to either, which moves the rest of its sequence.
    assert errors.median() < 1e-5
    assert errors.max() < (0.2 if fp8 else 1e-5)


@pytest.mark.parametrize(
    ("dtype", "fp8", "limit"),
    [
        (torch.float16, False, 0.005),
        (torch.bfloat16, False, 0.04),
        (torch.float16, True, 0.1),
        (torch.bfloat16, True, 0.15),
    ],
)
def test_16_bit_segments_differ_only_by_rounding(dtype, fp8, limit, checkpoints, tmp_path, monkeypatch):
    setup = setup_for(checkpoints("llama", fp8), dtype)
    logits = logits_of(stand_in.stand_in_backend(setup, tmp_path, monkeypatch)[0], setup)
    assert logits.dtype == dtype
    assert logit_error(logits, logits_of(TorchBackend(setup), setup)) < limit


@pytest.mark.parametrize("pad", [False, True])
def test_the_executor_on_segments_matches_transformers(pad, checkpoints, tmp_path, monkeypatch):
    folder, libraries = checkpoints("qwen2"), []

    def make_backend(setup):
        backend, library = stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=pad)
        libraries.append(library)
        return backend

    recipe, cpu = recipe_for(folder, dtype="float32"), torch.device("cpu")
    executor = start_executor(setup_for(folder).checkpoint, recipe, make_backend, cpu)
    prompts = [*PROMPTS, list(range(150))]  # The last is split over two steps.
    requests = [
        executor.submit(prompt, SamplingParams(max_tokens=3 + index, temperature=0, ignore_eos=True))
        for index, prompt in enumerate(prompts)
    ]
    while executor.has_work:
        executor.step()
    model = reference_model(folder)
    for index, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        assert request.outputs[0].token_ids == reference_greedy(model, prompt, 3 + index)
    assert len(libraries[0].activations) == 1


@pytest.mark.parametrize(("family", "fp8"), [("gemma3_text", False), ("llama", True)])
def test_segments_apply_adapters_if_built_for_them(family, fp8, checkpoints, tmp_path, monkeypatch):
    def maker(lora):
        return lambda setup: stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=fp8, lora=lora)[0]

    assert_same_tokens_as_torch(checkpoints(family, fp8), maker(True), tmp_path)
    with pytest.raises(InputError, match=r"build\.enable_lora"):
        assert_same_tokens_as_torch(checkpoints(family, fp8), maker(False), tmp_path)


def test_tensorrt_compiles_the_segments_between_adapters(checkpoints, tmp_path):
    source = checkpoints("llama", True)
    recipe = recipe_for(source, {"targets": ["sm89"], "enable_lora": True})
    program = Program.read(build_engine(recipe, source, tmp_path / "engine").folder)
    assert program.takes_adapters
    assert len(list(tmp_path.glob("engine/plans/*.plan"))) == 9
    assert sum(getattr(step, "plugin", None) == "lora" for step in program.steps) == 8


@pytest.mark.parametrize("pad", [False, True])
def test_a_full_step_can_be_scored(pad, checkpoints, tmp_path, monkeypatch):
    folder, prompt, rows = checkpoints(), list(range(128)), []

    def make_backend(setup):
        return stand_in.stand_in_backend(setup, tmp_path, monkeypatch, pad=pad)[0]

    recipe, cpu = recipe_for(folder, dtype="float32"), torch.device("cpu")
    executor = start_executor(setup_for(folder).checkpoint, recipe, make_backend, cpu)
    executor.observe_logits = lambda request, position, logits: rows.append(logits.clone())
    executor.submit(prompt, SamplingParams(max_tokens=1, prompt_logprobs=True))
    while executor.has_work:
        executor.step()
    expected = reference_model(folder)(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(torch.cat(rows)[:127], expected[:127], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("plugins", "kernels"), [(False, 2 * 8 + 9), (True, 4 + 1)])
def test_a_second_start_compiles_no_kernels(plugins, kernels, checkpoints, tmp_path, monkeypatch):
    """A plan with a GEMM has sizes up to 128 tokens, or 136 rows of logits. Any other has one."""
    setup, counts = setup_for(checkpoints()), []
    (tmp_path / "kernels").write_text("from another GPU")
    graphs, steps = stand_in.record_segments(setup, gemm_plugin=plugins, gemm_swiglu_plugin=plugins)
    for _ in range(2):
        program, plans, library = stand_in.stand_in_plans(setup, tmp_path, monkeypatch, graphs, steps)
        backend = TensorRTBackend(setup, program, plans, pad=True)
        WarmUp(program, plans, backend.embedding, setup.limits).run(None, progress)
        counts.append(len(library.compiled))
        for prompts in (PROMPTS, PROMPTS[:1], [list(range(128))]):
            backend.forward(prompt_state(setup, prompts))
        assert len(library.compiled) == counts[-1]
    assert counts == [kernels, 0]


@pytest.mark.parametrize(("free_bytes", "ahead"), [(2**30, 2 * 8 + 9), (100, 0)])
def test_one_of_like_plans_compiles_ahead_if_there_is_room(free_bytes, ahead, tmp_path, monkeypatch):
    """Of the five plans, the three between layers are alike."""
    setup, found = setup_for(tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)), []
    program, plans, library = stand_in.stand_in_plans(
        setup, tmp_path, monkeypatch, *stand_in.record_segments(setup)
    )
    library.free_bytes, run = free_bytes, plans.run
    monkeypatch.setattr(plans, "run", lambda *each: (found.append(len(library.compiled)), run(*each)))
    WarmUp(program, plans, TensorRTBackend(setup, program, plans).embedding, setup.limits).run(None, progress)
    assert (found[0], len(library.compiled)) == (ahead, 4 * 8 + 9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layers_gemms_share_their_scales_and_so_their_kernels(dtype, tmp_path):
    setup = setup_for(tiny_checkpoint(tmp_path, fp8=True, num_hidden_layers=6), dtype)
    scales = {
        graph.weights[node.input[1]].item()
        for graph in stand_in.record_segments(setup)[0]
        for node in graph.nodes
        if node.op_type == "DequantizeLinear"
    }
    assert scales <= ({16.0**-power for power in range(4)} if dtype == torch.float16 else {1.0})


def test_the_stand_in_has_only_what_tensorrt_has():
    for name in ("IRuntimeCache", "IRuntimeConfig", "IExecutionContext", "ICudaEngine"):
        used = {member for member in vars(getattr(stand_in, name)) if not member.startswith("_")}
        assert used <= set(dir(getattr(tensorrt_rtx, name)))


@given(st.integers(1, 20000), st.integers(0, 20000))
def test_padding_is_bounded_and_settles(rows, room):
    padded = padded_rows(rows, rows + room)
    assert rows <= padded <= rows + room
    assert padded < (2 if rows <= 256 else 1.5) * rows
    assert padded_rows(padded, rows + room) == padded


@pytest.mark.parametrize("family", FAMILIES)
def test_a_segment_gives_only_what_later_steps_take(family, checkpoints):
    graphs, _ = stand_in.record_segments(setup_for(checkpoints(family)))
    assert [len(graph.outputs) for graph in graphs] == [2, 2, 1]


def test_a_tied_table_is_in_no_plan(checkpoints):
    graphs, _ = stand_in.record_segments(setup_for(checkpoints("qwen2")))
    assert ["embedding" in graph.inputs for graph in graphs] == [True, False, True]
    assert sum(w.numel() for graph in graphs for w in graph.large_weights().values()) == (
        setup_for(checkpoints("qwen2")).checkpoint.config.block_parameters
    )


def test_a_segments_weights_are_freed_before_later_layers_are_read(tmp_path):
    setup, seen, alive = setup_for(tiny_checkpoint(tmp_path, num_hidden_layers=6)), [], []

    def emit(graph):
        seen.extend(weakref.ref(weight) for weight in graph.large_weights().values())
        alive.append(sum(weight() is not None for weight in seen))

    SegmentOps(setup.dtype, emit).record(WeightReader(setup.checkpoint, setup.dtype, setup.device).model())
    assert len(seen) == 25
    assert max(alive) <= 5


@pytest.mark.parametrize(
    ("family", "fp8", "dtype"),
    [
        ("llama", True, torch.bfloat16),
        ("qwen2", True, torch.float16),
        ("qwen3", False, torch.bfloat16),
        ("gemma3_text", True, torch.bfloat16),
        ("mistral", False, torch.float16),
        ("qwen2", False, torch.float32),
    ],
)
def test_tensorrt_compiles_the_segments(family, fp8, dtype, checkpoints, tmp_path):
    compiler = Compiler("tensorrt-rtx", ["sm89", "sm120"])
    for graph in stand_in.record_segments(setup_for(checkpoints(family, fp8), dtype))[0]:
        compiler.compile(graph, [{"tokens": Range(1, 16, 128)}], tmp_path / "plan")
        assert (tmp_path / "plan").stat().st_size > sum(w.nbytes for w in graph.large_weights().values())


def test_a_graph_that_tensorrt_refuses_is_an_error_in_its_words(checkpoints, tmp_path):
    graph = stand_in.record_segments(setup_for(checkpoints("llama", True)))[0][0]
    with pytest.raises(PlanError, match=r"could not compile segment_000: .*sm86.*fp8"):
        Compiler("tensorrt-rtx", ["sm86"]).compile(graph, [{"tokens": Range(1, 16, 128)}], tmp_path / "plan")
