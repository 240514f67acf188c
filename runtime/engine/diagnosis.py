"""What `inspect` says of an engine, and `doctor` of this machine."""

import platform
from pathlib import Path
from typing import Any

from llmctl.runtime.artifact.choice import choose_backend, obstacle, supported
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.artifact.manifest import KERNELS, PLANS
from llmctl.runtime.artifact.program import Program, RunGemm, RunPlugin
from llmctl.runtime.checkpoint.inventory import HEAD
from llmctl.runtime.host import machine, store
from llmctl.runtime.host.machine import FULL, RTX

LIBRARIES = ("llmctl", "torch", "triton", RTX, FULL, "onnx", "transformers", "nvidia-modelopt", "datasets")


def describe_engine(folder: Path) -> dict[str, Any]:
    """Raises an InputError that names the file if one differs from the manifest."""
    engine = EngineFolder.open(folder, reread=True)
    manifest, checkpoint, gpu = engine.manifest, engine.checkpoint, machine.find_gpu()
    choice = choose_backend("auto", manifest.plans, gpu, "auto", engine.rebuild_command)
    plans = [name for name in manifest.files if name.endswith(".plan")]
    has_kernels = any(name.startswith(PLANS) and name.endswith(KERNELS) for name in manifest.files)
    ranks, gpus = manifest.recipe.build.tensor_parallel_size, machine.gpu_count()
    too_few = {"ranks": f"{ranks} GPUs are needed, and this machine has {gpus}"} if 0 < gpus < ranks else {}
    return {
        "folder": str(engine.folder),
        "format_version": manifest.format_version,
        "model": manifest.recipe.model,
        "revision": manifest.recipe.revision,
        "architecture": checkpoint.config.architecture,
        "weights": "pretrained" if checkpoint.random_seed is None else "random",
        "quantization": {
            **(checkpoint.storage.describe() if checkpoint.storage else {"algo": "none"}),
            "kv_cache": checkpoint.kv_cache,
        },
        "calibration": manifest.calibration,
        "build": manifest.recipe.build.to_dict(),
        "plans": manifest.plans
        and {"count": len(plans), "ranks": ranks, "kernels": has_kernels, **manifest.plans.model_dump()},
        "operations": manifest.plans and _operations(engine),
        "versions": manifest.versions,
        "files": {"verified": len(manifest.files), "bytes": sum(f.size for f in manifest.files.values())},
        "here": {
            "auto": f"{choice.backend}, because {choice.reason}",
            "tensorrt": obstacle(manifest.plans, gpu, "auto", engine.rebuild_command) or "can run",
            **too_few,
        },
    }


def _operations(engine: EngineFolder) -> dict[str, list[str]]:
    """Who runs what on the `tensorrt` back end. A kind of GEMM is in both lists if the layers differ."""
    part = engine.checkpoint.split(engine.manifest.recipe.build.tensor_parallel_size)[0]
    program = Program.read(engine.folder, part.plan_prefix)
    ours = {step.weights for step in program.steps if isinstance(step, RunGemm)}
    named = [step.plugin for step in program.steps if isinstance(step, RunPlugin)]
    found = {"tensorrt": ["embedding", "norms"], "plugins": named + program.plans[0].plugins}
    for index, layer in enumerate(part.config.layers):
        for key in layer.gemms:
            found["plugins" if f"model.layers.{index}.{key}" in ours else "tensorrt"].append(f"{key} GEMM")
    found["plugins" if HEAD in ours else "tensorrt"].append(f"{HEAD} GEMM")
    return {runner: list(dict.fromkeys(names)) for runner, names in found.items()}


def describe_machine() -> dict[str, Any]:
    import torch

    from llmctl.runtime.backends.tensorrt.library import PlanError, load_library

    gpu, versions = machine.find_gpu(), {name: machine.version_of(name) for name in LIBRARIES}
    library = FULL if versions[FULL] and gpu else RTX
    no_gpu = None if gpu else "there is no NVIDIA GPU, or no driver"
    if gpu and not torch.cuda.is_available():
        no_gpu = (
            f"PyTorch {torch.__version__} can't use the GPU; install a build for CUDA {gpu.cuda} or older"
        )
    no_tensorrt = None if versions[library] else f"TensorRT is not installed; run `{machine.INSTALL[RTX]}`"
    if not no_tensorrt:
        try:
            load_library(library)
        except PlanError as error:
            no_tensorrt = str(error)
    old = f"{gpu} is older than sm89" if gpu and int(gpu.target[2:]) < 89 else None
    unsupported = (
        f"NVIDIA does not support {library} on {gpu}" if gpu and not supported(library, gpu) else None
    )

    def missing(name: str) -> str | None:
        return None if versions[name] else f"{name} is not installed"

    no_kernels = no_gpu or missing("triton")
    obstacles = {
        "quantize": missing("nvidia-modelopt"),
        "calibrate on hub data sets": missing("nvidia-modelopt") or missing("datasets"),
        "build plans": no_tensorrt or missing("onnx"),
        "run on the CPU": None,
        "run torch on the GPU": no_kernels,
        "run FP8 on the GPU": no_kernels or old,
        "run tensorrt when asked": no_kernels or no_tensorrt,
        "run tensorrt under auto": no_kernels or no_tensorrt or unsupported,
    }
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "home": str(store.home()),
        "gpu": gpu and vars(gpu),
        "libraries": versions,
        "works": {task: {"ok": not reason, "reason": reason} for task, reason in obstacles.items()},
    }
