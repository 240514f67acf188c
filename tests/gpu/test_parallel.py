"""Tensor parallelism on one GPU: NCCL with a single rank, and two ranks that share the GPU through gloo."""

from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from llmctl.builder import build_engine
from llmctl.builder.plans import PlanWriter
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.host import machine
from llmctl.runtime.parallel.spawn import spawn
from tests.engine_cases import PROMPTS, recipe_for, tiny_checkpoint
from tests.format_cases import tiny_awq, tiny_gptq
from tests.lora_cases import KINDS, logit_errors, save_adapter
from tests.runtime.helpers import generate, tokens_of
from tests.tiny_models import reference_greedy, reference_model

pytestmark = pytest.mark.gpu


def build(folder, monkeypatch, backend, size, **options):
    """A float32 engine, built in this process, and the tokens of `transformers`."""
    if backend == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
    source = tiny_checkpoint(folder / "model")
    keys = {"tensor_parallel_size": size, **({"library": "tensorrt-rtx"} if backend == "tensorrt" else {})}
    recipe = recipe_for(source, keys, backend=backend, dtype="float32", **options)

    def in_process(job):
        PlanWriter(Path(job["folder"]), recipe, SimpleNamespace(**job["plans"])).write()

    monkeypatch.setattr("llmctl.builder.assemble.run_worker", in_process)
    model = reference_model(source)
    return build_engine(recipe, source, folder / "engine"), [reference_greedy(model, p, 8) for p in PROMPTS]


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_nccl_runs_inside_cuda_graphs(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "split", lambda self, size: [self.for_rank(0, 1)])
    engine, expected = build(tmp_path, monkeypatch, backend, 1)
    captured, all_reduce = [], dist.all_reduce

    def noted(tensor):
        captured.append(torch.cuda.is_current_stream_capturing())
        all_reduce(tensor)

    monkeypatch.setattr(dist, "all_reduce", noted)
    with closing(spawn(1)) as ranks, closing(engine.start(None, ranks)) as executor:
        assert (dist.get_backend(), executor.backend_name, any(captured)) == ("nccl", backend, True)
        for _ in range(2):
            captured.clear()
            assert tokens_of(generate(executor, PROMPTS, max_tokens=8)) == expected
            assert len(captured) <= 5  # One step's. Those that decode are replayed.
    assert not dist.is_initialized()


def test_a_group_can_be_formed_after_one_is_aborted(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "split", lambda self, size: [self.for_rank(0, 1)])
    engine, expected = build(tmp_path, monkeypatch, "torch", 1)
    for _ in range(2):
        with closing(spawn(1)) as ranks, closing(engine.start(None, ranks)) as executor:
            assert tokens_of(generate(executor, PROMPTS, max_tokens=8)) == expected
            with pytest.raises(KeyboardInterrupt), ranks.together():
                raise KeyboardInterrupt
        assert not dist.is_initialized()


def test_two_ranks_on_one_gpu_give_the_tokens_of_transformers(tmp_path, monkeypatch):
    """NCCL refuses to share a GPU, and gloo can't be captured. All else is as on two GPUs."""
    engine, expected = build(tmp_path, monkeypatch, "tensorrt", 2, runtime={"use_cuda_graph": False})
    with closing(spawn(2, gpus=[0, 0], backend="gloo")) as ranks:
        for backend in ("torch", "tensorrt"):
            with closing(
                engine.start(engine.recipe.model_copy(update={"backend": backend}), ranks)
            ) as executor:
                assert executor.backend_name == backend
                assert tokens_of(generate(executor, PROMPTS, max_tokens=8)) == expected


def test_two_ranks_on_one_gpu_give_pefts_logits_on_quantized_bases(tmp_path):
    bases = [(tiny_awq, 0.02), (tiny_gptq, 0.02), (partial(tiny_checkpoint, fp8=True), 0.2)]
    with closing(spawn(2, gpus=[0, 0], backend="gloo")) as ranks:
        for number, (make, limit) in enumerate(bases):
            source = make(tmp_path / str(number) / "model")
            options = {"backend": "torch", "dtype": "float16", "runtime": {"use_cuda_graph": False}}
            recipe = recipe_for(source, {"tensor_parallel_size": 2}, **options)
            engine = build_engine(recipe, source, source.with_name("engine"))
            requests = [None, save_adapter(source, source.with_name("adapter"), **KINDS["patterns"])]
            with closing(engine.start(None, ranks)) as executor:
                (plain, _), (adapted, effect) = logit_errors(executor, source, requests)
            assert max(plain.median(), adapted.median()) < limit < effect / 2


def test_more_ranks_than_gpus_are_refused(tmp_path):
    from llmctl import LLM

    assert machine.gpu_count() == torch.cuda.device_count()
    with pytest.raises(InputError, match=f"GPUs on this machine, and it has {machine.gpu_count()}"):
        LLM(tmp_path, tensor_parallel_size=2 * machine.gpu_count())
