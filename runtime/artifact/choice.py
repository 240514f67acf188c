"""Whether plans are built, and which back end runs. Every answer comes with its reason."""

from dataclasses import dataclass

from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.manifest import PlanSpec
from llmctl.runtime.host import machine
from llmctl.runtime.host.machine import RTX, Gpu

RTX_SUPPORTED = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
"""The GPUs that NVIDIA supports TensorRT-RTX on, and that it can build for without having one."""
RTX_STAND_INS = {"sm90": "sm89"}
"""It can't name these, but they run the plans of another target: kernels are compiled where a plan runs."""


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str


def supported(library: str, gpu: Gpu) -> bool:
    return gpu.target in RTX_SUPPORTED if library == RTX else int(gpu.target[2:]) >= 75


def obstacle(plans: PlanSpec | None, gpu: Gpu | None, dtype: str, rebuild: str) -> str | None:
    """Why the plans can't run here, with the remedy. `rebuild` is the command that compiles them anew."""
    if gpu is None:
        return "TensorRT needs an NVIDIA GPU, and PyTorch sees none here"
    if plans is None:
        return f"the engine has no TensorRT plans; `{rebuild}` adds them"
    installed = machine.version_of(plans.library)
    if installed is None:
        return f"the plans were built by {plans}, which is not installed; install it, or run `{rebuild}`"
    if installed != plans.version or gpu.target not in plans.targets:
        return (
            f"the plans were built by {plans}, but this machine has {plans.library} {installed} and "
            f"{gpu}; `{rebuild}` rebuilds them, with no calibration"
        )
    if dtype not in ("auto", plans.dtype):
        return (
            f"the plans compute in {plans.dtype}, not {dtype}; `{rebuild} --set dtype={dtype}` rebuilds them"
        )
    return None


def choose_backend(asked: str, plans: PlanSpec | None, gpu: Gpu | None, dtype: str, rebuild: str) -> Choice:
    if asked == "torch":
        return Choice("torch", "it was asked for")
    problem = obstacle(plans, gpu, dtype, rebuild)
    if asked == "tensorrt":
        if problem:
            raise InputError(f"the tensorrt back end can't run: {problem}")
        return Choice("tensorrt", "it was asked for")
    library = plans.library if plans else RTX
    if gpu and not supported(library, gpu):
        return Choice("torch", f"NVIDIA does not support {library} on {gpu}")
    if problem:
        return Choice("torch", problem)
    return Choice("tensorrt", f"the engine has plans for {gpu}")
