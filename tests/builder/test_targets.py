import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from pydantic import ValidationError

from llmctl.builder import assemble, build_key, check_targets
from llmctl.builder.targets import choose_toolchain, plan_spec
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.artifact.choice import choose_backend
from llmctl.runtime.artifact.manifest import PlanSpec
from llmctl.runtime.checkpoint.folder import Checkpoint
from tests.engine_cases import recipe_for


@pytest.mark.parametrize(
    ("gpu", "full", "backend", "targets", "expected"),
    [
        (None, None, "auto", None, ("tensorrt-rtx", ("sm89",))),
        (None, "11.0", "tensorrt", None, ("tensorrt-rtx", ("sm89",))),
        (None, None, "auto", ["h100"], ("tensorrt-rtx", ("sm90",))),
        ("sm120", None, "auto", None, ("tensorrt-rtx", ("sm120",))),
        ("sm90", None, "tensorrt", None, ("tensorrt-rtx", ("sm90",))),
        ("sm90", None, "auto", ["RTX 5090", "L4", "sm_89"], ("tensorrt-rtx", ("sm89", "sm120"))),
        ("sm90", "11.0", "auto", None, ("tensorrt", ("sm90",))),
        ("sm90", "11.0", "auto", ["sm89"], ("tensorrt-rtx", ("sm89",))),
    ],
)
def test_which_plans_are_built(gpu, full, backend, targets, expected, pretend):
    pretend(gpu, tensorrt=full, tensorrt_rtx="1.6")
    toolchain = choose_toolchain(recipe_for("m", {"targets": targets}, backend=backend))
    assert (toolchain.library, toolchain.targets) == expected


@pytest.mark.parametrize(
    ("gpu", "rtx", "backend", "reason"),
    [
        ("sm90", "1.6", "auto", "does not support"),
        (None, None, "auto", "not installed"),
        ("sm89", "1.6", "torch", "asks"),
    ],
)
def test_why_no_plans_are_built(gpu, rtx, backend, reason, pretend):
    pretend(gpu, tensorrt_rtx=rtx)
    assert reason in choose_toolchain(recipe_for("m", backend=backend))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        ({"targets": ["a100", "l4"]}, {"quantization": {"algo": "fp8"}}, "sm80 has no FP8"),
        ({"targets": ["t4"]}, {"dtype": "bfloat16"}, "sm75 has no bfloat16"),
        ({"targets": ["t4"]}, {"quantization": {"algo": "int4_awq"}}, "sm75 has no INT4"),
        ({"targets": ["b200"]}, {}, "sm100 only on such a GPU"),
        ({"library": "tensorrt"}, {}, "here that is none"),
    ],
)
def test_what_a_target_lacks_is_refused_from_the_recipe_alone(build, options, message, pretend):
    pretend(None, tensorrt_rtx="1.6")
    with pytest.raises(InputError, match=message):
        check_targets(recipe_for("not/downloaded", build, **options))


def test_tensorrt_by_name_needs_tensorrt(pretend):
    pretend(None, tensorrt_rtx=None)
    with pytest.raises(InputError, match="pip install"):
        check_targets(recipe_for("m", backend="tensorrt"))


def test_an_unknown_gpu_is_refused():
    with pytest.raises(ValidationError, match="unknown GPU 'voodoo2'"):
        recipe_for("m", {"targets": ["Voodoo 2"]})


@pytest.mark.parametrize(("target", "dtype"), [("sm89", "bfloat16"), ("sm75", "float16")])
def test_plans_are_16_bit_even_when_built_on_a_cpu(target, dtype, tiny_llama, pretend):
    pretend(None, tensorrt_rtx="1.6")
    recipe = recipe_for("m", {"targets": [target]})
    assert plan_spec(recipe, choose_toolchain(recipe), Checkpoint.open(tiny_llama)).dtype == dtype


def test_the_key_follows_what_shapes_an_engine(pretend):
    pretend(None, tensorrt_rtx="1.6")
    key = build_key(recipe_for("m"))
    assert (
        build_key(recipe_for("m", runtime={"max_batch_size": 2}, bench={"isl": 5}, backend="tensorrt")) == key
    )
    for changed in (
        recipe_for("m", {"max_num_tokens": 64}),
        recipe_for("m", {"targets": ["sm120"]}),
        recipe_for("m", dtype="float16"),
        recipe_for("m", backend="torch"),
    ):
        assert build_key(changed) != key
    pretend(None, tensorrt_rtx="1.5")
    assert build_key(recipe_for("m")) != key


def test_the_builders_front_imports_nothing_heavy():
    code = "import sys, llmctl.builder; print({'torch', 'onnx', 'tensorrt_rtx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def plans(target="sm89", version="1.6", library="tensorrt-rtx"):
    return PlanSpec(library=library, version=version, targets=[target], dtype="bfloat16")


@pytest.mark.parametrize(
    ("spec", "gpu", "dtype", "words"),
    [
        (plans(), None, "auto", ["needs an NVIDIA GPU"]),
        (None, "sm89", "auto", ["no TensorRT plans", "REBUILD"]),
        (plans(), "sm120", "auto", ["for sm89", "Some GPU (sm120)", "REBUILD"]),
        (plans(version="1.5"), "sm89", "auto", ["tensorrt-rtx 1.5", "tensorrt-rtx 1.6", "REBUILD"]),
        (plans(library="tensorrt"), "sm89", "auto", ["not installed"]),
        (plans(), "sm89", "float16", ["bfloat16, not float16"]),
    ],
)
def test_plans_that_cannot_run_are_an_error_by_name_and_torch_under_auto(spec, gpu, dtype, words, pretend):
    gpu = pretend(gpu, tensorrt_rtx="1.6")
    choice = choose_backend("auto", spec, gpu, dtype, "REBUILD")
    with pytest.raises(InputError) as error:
        choose_backend("tensorrt", spec, gpu, dtype, "REBUILD")
    assert choice.backend == "torch"
    assert all(word in choice.reason and word in str(error.value) for word in words)


@pytest.mark.parametrize(
    ("asked", "library", "target", "expected"),
    [
        ("auto", "tensorrt-rtx", "sm89", "tensorrt"),
        ("torch", "tensorrt-rtx", "sm89", "torch"),
        ("auto", "tensorrt-rtx", "sm90", "torch"),
        ("tensorrt", "tensorrt-rtx", "sm90", "tensorrt"),
        ("auto", "tensorrt", "sm90", "tensorrt"),
    ],
)
def test_auto_runs_plans_only_where_nvidia_supports_them(asked, library, target, expected, pretend):
    gpu = pretend(target, tensorrt_rtx="1.6", tensorrt="1.6")
    assert choose_backend(asked, plans(target, library=library), gpu, "auto", "").backend == expected


@pytest.mark.parametrize("library", ["auto", "tensorrt"])
def test_only_auto_goes_on_when_full_tensorrt_fails(
    library, checkpoints, pretend, tmp_path, monkeypatch, caplog
):
    def compile_with_rtx_only(job):
        (Path(job["folder"]) / "plans").mkdir()
        if job["plans"]["library"] == "tensorrt":
            raise LlmctlError("it crashed")

    pretend("sm89", tensorrt="10.16")
    monkeypatch.setattr(assemble, "run_worker", compile_with_rtx_only)
    build = partial(assemble.build_engine, recipe_for(checkpoints(), {"library": library}), checkpoints())
    if library == "auto":
        assert build(tmp_path / "engine").manifest.plans.library == "tensorrt-rtx"
        assert "tensorrt failed, so the build goes on with tensorrt-rtx: it crashed" in caplog.text
    else:
        with pytest.raises(LlmctlError, match="it crashed"):
            build(tmp_path / "engine")
