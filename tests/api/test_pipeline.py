import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmctl import LLM, GateError, InputError, builder, load_recipe, quant
from llmctl.api import cache, pipeline
from llmctl.quant.record import CalibrationRecord
from llmctl.runtime.host import machine, store
from tests.format_cases import tiny_gptq
from tests.tiny_models import save_tiny_model


@pytest.fixture
def steps(monkeypatch):
    """The names of the steps that really ran."""
    ran = []

    def counted(module, name):
        step = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: ran.append(name) or step(*given, **named))

    counted(quant, "quantize")
    counted(builder, "build_engine")
    return ran


@pytest.fixture
def recipe(tiny_llama, tmp_path):
    model, data = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "data.txt"
    data.write_text("one line\nanother line\nand a third\n")
    values = {"model": model, "backend": "torch", "quantization.calibration": {"dataset": data, "samples": 2}}
    return lambda *overrides: load_recipe(values=values, overrides=overrides)


def test_each_change_repeats_only_the_steps_that_it_shapes(recipe, steps, tmp_path):
    def after(*overrides):
        steps.clear()
        pipeline.engine_for(recipe(*overrides))
        return steps

    assert after() == ["quantize", "build_engine"]
    assert after() == []
    assert after("runtime.max_batch_size=2", "bench.isl=5", "quantization.max_perplexity_increase=1e9") == []
    assert after("build.max_batch_size=2") == ["build_engine"]
    assert after("quantization.kv_cache=fp8") == ["quantize", "build_engine"]
    (tmp_path / "data.txt").write_text("some other\ntext to\nread\n")
    assert after() == ["quantize", "build_engine"]
    save_tiny_model(tmp_path / "model", seed=1)
    assert after() == ["quantize", "build_engine"]


def test_a_limit_that_can_never_hold_is_refused_before_calibration(recipe, steps):
    with pytest.raises(InputError, match="2048"):
        pipeline.engine_for(recipe("build.max_seq_len=4096"))
    assert steps == []


@pytest.mark.parametrize(
    ("gpu", "backend", "message"),
    [(None, "tensorrt", "needs an NVIDIA GPU"), (machine.Gpu("A100", "sm80", 0, "13.0"), "torch", "8.9")],
)
def test_what_this_machine_cannot_run_is_refused_before_any_work(
    recipe, steps, monkeypatch, gpu, backend, message
):
    monkeypatch.setattr(machine, "find_gpu", lambda: gpu)
    with pytest.raises(InputError, match=message):
        pipeline.engine_for(recipe(f"backend={backend}"))
    assert steps == []


def test_a_cached_engine_that_was_rebuilt_in_place_is_no_cache_hit(recipe):
    plain = recipe("quantization=none")
    pipeline.build(recipe("quantization=none", "build.max_batch_size=1"), pipeline.build(plain))
    assert pipeline.build(plain).recipe.build.max_batch_size == 256


def test_the_loss_limit_holds_on_a_cache_hit_and_writes_no_output(recipe, tmp_path):
    source = pipeline.checkpoint_for(recipe(), tmp_path / "fp8").folder
    record = CalibrationRecord.read(source)
    dataclasses.replace(record, perplexity_after=1.05 * record.perplexity_before).write(source)
    pipeline.build(recipe(f"model={source}"))
    strict = recipe(f"model={source}", "quantization.max_perplexity_increase=4")
    for step in (pipeline.build, pipeline.checkpoint_for):
        with pytest.raises(GateError, match=r"\+5\.0%"):
            step(strict, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("output", [None, "out"])
def test_a_damaged_engine_is_no_cache_hit(recipe, tmp_path, output):
    plain, output = recipe("quantization=none"), output and tmp_path / output
    (weights,) = pipeline.build(plain, output=output).checkpoint.weight_files()
    weights.write_bytes(weights.read_bytes()[:-2] + b"xx")
    pipeline.build(plain, output=output).verify()


def test_racing_builds_do_the_work_once(recipe, steps):
    with ThreadPoolExecutor(3) as pool:
        engines = list(pool.map(pipeline.engine_for, [recipe("weights=random")] * 3))
    assert len({engine.folder for engine in engines}) == 1
    assert steps == ["quantize", "build_engine"]


def test_the_last_build_is_remembered_for_each_folder_with_its_run_settings(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pipeline.last_built() == (load_recipe("fp8.yaml"), None)
    pipeline.build(recipe("quantization=none"))
    built = pipeline.build(recipe("quantization=none", "runtime.max_batch_size=3"))
    remembered, engine = pipeline.last_built()
    assert (engine.folder, remembered.runtime.max_batch_size) == (built.folder, 3)
    monkeypatch.chdir(tmp_path / "model")
    assert pipeline.last_built()[1] is None
    monkeypatch.chdir(tmp_path)
    cache.remove(*cache.entries())
    with pytest.raises(InputError, match="last built in this folder can't be used"):
        pipeline.last_built()


def test_an_engine_cannot_vouch_for_its_own_code(recipe, tmp_path):
    (tmp_path / "model/custom.py").write_text("")
    folder = pipeline.build(recipe("quantization=none", "trust_remote_code=true")).folder
    untrusting, engine = pipeline.open_engine(folder)
    with pytest.raises(InputError, match="trust_remote_code"):
        pipeline.engine_for(untrusting, engine)
    assert pipeline.engine_for(load_recipe(untrusting, values={"trust_remote_code": True}), engine) is engine


@pytest.mark.parametrize("output", [None, "out"])
@pytest.mark.parametrize("step", [pipeline.build, pipeline.checkpoint_for])
def test_a_loss_limit_that_nothing_was_measured_for_does_not_pass(recipe, tmp_path, step, output):
    limit, output = "quantization.max_perplexity_increase=1e9", output and tmp_path / output
    tiny_gptq(tmp_path / "gptq")
    for model, cause in ("weights=random", "random weights"), (f"model={tmp_path}/gptq", "already quantized"):
        step(recipe(model))  # A cache hit must not pass either.
        with pytest.raises(InputError, match=f"can't be checked, since .*{cause}"):
            step(recipe(model, limit), output=output)
    assert not (tmp_path / "out").exists()
    for model in ("weights=random", "weights=pretrained"):
        assert step(recipe(model, limit, "quantization.algo=none"), output=output).folder.exists()


def test_a_run_compiles_no_plans_that_it_cannot_use_but_build_and_save_do(recipe, steps, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    auto = recipe("backend=auto", "quantization=null")
    with LLM(recipe=auto) as llm:
        assert not list(store.home().rglob("*.plan"))
        assert list((llm.save(tmp_path / "saved") / "plans").glob("*.plan"))
    built = pipeline.build(auto)
    assert built.manifest.plans
    steps.clear()
    assert (pipeline.engine_for(auto).folder, steps) == (built.folder, [])
