"""Which plans a recipe asks for on this machine. Imports nothing heavy, so that it can run first."""

from dataclasses import dataclass

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.choice import RTX_STAND_INS, RTX_SUPPORTED, supported
from llmctl.runtime.artifact.manifest import PlanSpec
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.host import machine
from llmctl.runtime.host.machine import FULL, RTX

DEFAULT_TARGET = "sm89"
"""The oldest architecture with FP8."""
OLDEST_WITH = {"FP8": 89, "bfloat16": 80, "INT4": 80}


@dataclass(frozen=True)
class Toolchain:
    library: str
    version: str
    targets: tuple[str, ...]


def choose_toolchain(recipe: Recipe, *, full_works: bool = True) -> Toolchain | str:
    """What compiles the recipe's plans here, or the reason why none are built."""
    if recipe.backend == "torch":
        return "the recipe asks for the torch back end"
    gpu, named = machine.find_gpu(), recipe.build.targets
    targets = tuple(named or [gpu.target if gpu else DEFAULT_TARGET])
    local = gpu is not None and targets == (gpu.target,)
    required = recipe.backend == "tensorrt" or named is not None
    library: str = recipe.build.library
    our_gemms = True in recipe.build.plugin_config.to_dict().values()
    if library == "auto":
        library = FULL if local and full_works and not our_gemms and machine.version_of(FULL) else RTX
    else:
        required = True
    if library == FULL and our_gemms:
        raise InputError(
            f"build.plugin_config: the GEMM plugins run between the plans of {RTX}, and {FULL} builds only "
            "one; leave them at auto, or change build.library"
        )
    if library == FULL and not local:
        raise InputError(
            f"build.library: {FULL} builds only for the GPU of the machine that it runs on, and here that is "
            f"{gpu or 'none'}; build on {targets[0]} itself, or use {RTX}"
        )
    version = machine.version_of(library)
    if version is None:
        if required:
            raise InputError(
                f"plans need {library}, which is not installed; run `{machine.INSTALL[library]}`"
            )
        return "TensorRT is not installed"
    if gpu and not required and not supported(library, gpu):
        return f"NVIDIA does not support {library} on {gpu}; `--backend tensorrt` builds them anyway"
    portable = sorted({*RTX_SUPPORTED, *RTX_STAND_INS}, key=lambda name: int(name[2:]))
    if not local and (others := [target for target in targets if target not in portable]):
        raise InputError(
            f"build.targets: {RTX} builds for {others[0]} only on such a GPU, and as the only target; "
            f"anywhere, it builds for {', '.join(portable)}"
        )
    return Toolchain(library, version, targets)


def plans_could_run(recipe: Recipe) -> bool:
    """Whether a run of the recipe on this machine could use the plans that a build would give it."""
    toolchain, gpu = choose_toolchain(recipe), machine.find_gpu()
    if isinstance(toolchain, str) or gpu is None:
        return False
    return recipe.backend == "tensorrt" or (
        gpu.target in toolchain.targets and supported(toolchain.library, gpu)
    )


def check_targets(recipe: Recipe, *, algo: str = "none") -> None:
    """Refuse a precision that a target lacks. `algo` is the checkpoint's, if that is made already."""
    toolchain = choose_toolchain(recipe)
    if isinstance(toolchain, str):
        return
    if algo == "none" and recipe.quantization:
        algo = recipe.quantization.algo
    for precision, used, remedy in (
        ("FP8", "fp8" in algo, "use a model and recipe without it, such as bf16.yaml"),
        ("INT4", "int4" in algo, "set backend: torch"),
        ("bfloat16", recipe.dtype == "bfloat16", "set dtype: float16"),
    ):
        lacking = [target for target in toolchain.targets if int(target[2:]) < OLDEST_WITH[precision]]
        if used and lacking:
            raise InputError(
                f"the target {lacking[0]} has no {precision}, which needs sm{OLDEST_WITH[precision]} or "
                f"newer; change build.targets, or {remedy}"
            )


def plan_spec(recipe: Recipe, toolchain: Toolchain, checkpoint: Checkpoint) -> PlanSpec:
    """Plans run on a GPU, so `dtype: auto` is a 16-bit type even where they are built without one."""
    has_bfloat16 = all(int(target[2:]) >= OLDEST_WITH["bfloat16"] for target in toolchain.targets)
    half = checkpoint.config.half_dtype if has_bfloat16 else "float16"
    dtype = half if recipe.dtype == "auto" else recipe.dtype
    return PlanSpec.model_validate({**vars(toolchain), "dtype": dtype})
