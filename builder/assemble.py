"""Writing an engine folder, whole or not at all."""

import logging
import os
import platform
import shutil
from pathlib import Path
from typing import Any

from llmctl.builder.child import run_worker
from llmctl.builder.targets import Toolchain, check_targets, choose_toolchain, plan_spec
from llmctl.builder.weight_check import require_finite
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import (
    CHECKPOINT,
    FORMAT_VERSION,
    MANIFEST,
    PLANS,
    FileEntry,
    Manifest,
    PlanSpec,
)
from llmctl.runtime.artifact.program import GRAPH_VERSION
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.hub import copy_model_files, model_files
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine import Engine
from llmctl.runtime.host import machine
from llmctl.runtime.host.digests import hash_files
from llmctl.runtime.host.files import expand_path, read_json
from llmctl.runtime.host.machine import FULL, RTX
from llmctl.runtime.host.staging import staged_folder
from llmctl.runtime.plugins.user import plugin_files, with_plugins

logger = logging.getLogger(__name__)

PACKAGES = ("llmctl", "torch", "onnx", "transformers", "nvidia-modelopt")
UNUSED = "this run could not use them; `llmctl build` adds them"


def build_key(recipe: Recipe, *, with_plans: bool = True) -> dict[str, Any]:
    """All that shapes an engine on this machine, besides its checkpoint."""
    toolchain = choose_toolchain(recipe) if with_plans else UNUSED
    return {
        "format": [FORMAT_VERSION, GRAPH_VERSION],
        "build": recipe.build.to_dict(),
        "dtype": recipe.dtype,
        "trust_remote_code": recipe.trust_remote_code,
        "plugins": list(plugin_files().values()) if recipe.build.plugins else [],
        "plans": None if isinstance(toolchain, str) else vars(toolchain),
    }


def build_engine(recipe: Recipe, checkpoint: Path, output: Path, *, with_plans: bool = True) -> Engine:
    """Make `output` an engine of the checkpoint folder. An earlier one stays until this one is whole."""
    source = with_plugins(Checkpoint.open(checkpoint), recipe.build.plugins)
    source.tensors()  # Refuses stray ones, which in an engine only get a warning.
    source.split(recipe.build.tensor_parallel_size)  # Refuses a number of ranks that does not suit it.
    check_targets(recipe, algo=source.algo)
    recipe = recipe.model_copy(deep=True)
    recipe.build.max_seq_len = Limits.resolve(source.config, recipe.build).max_seq_len
    toolchain = choose_toolchain(recipe)
    toolchain = toolchain if with_plans or isinstance(toolchain, str) else UNUSED
    versions = {name: version for name in PACKAGES if (version := machine.version_of(name))}
    in_place = os.path.realpath(checkpoint.parent) == os.path.realpath(expand_path(output))
    with staged_folder(output, carried=[MANIFEST] if in_place else []) as folder:
        _copy_checkpoint(source, folder / CHECKPOINT, with_code=recipe.trust_remote_code)
        try:
            spec = _add_plans(recipe, toolchain, source, folder)
        except InputError as error:  # It names the copy, which is about to go.
            raise InputError(str(error).replace(str(folder / CHECKPOINT), str(checkpoint))) from None
        if spec:
            versions[spec.library] = spec.version
        Manifest(
            recipe=recipe,
            versions={"python": platform.python_version(), **versions},
            targets=spec.targets if spec else [],
            plans=spec,
            calibration=read_json(checkpoint / "calibration.json", required=False) or None,
            files=_list_files(folder),
        ).write(folder)
    return Engine.open(output)


def _add_plans(
    recipe: Recipe, toolchain: Toolchain | str, source: Checkpoint, folder: Path
) -> PlanSpec | None:
    if isinstance(toolchain, str):
        logger.info("Building no TensorRT plans, because %s", toolchain)
        for file in source.weight_files():  # Compiling would have read them, and refused damaged ones.
            require_finite(file)
        return None
    spec = plan_spec(recipe, toolchain, source)
    logger.info("Building %s plans with %s", spec.dtype, spec)
    if (gpu := machine.find_gpu()) and gpu.target not in spec.targets:
        logger.warning("they will not run on this machine's %s, which build.targets omits", gpu)
    try:
        run_worker({"folder": str(folder), "recipe": recipe.to_dict(), "plans": spec.model_dump()})
    except LlmctlError as error:
        if isinstance(error, InputError) or spec.library != FULL or recipe.build.library != "auto":
            raise
        logger.warning("%s failed, so the build goes on with %s: %s", FULL, RTX, error)
        shutil.rmtree(folder / PLANS, ignore_errors=True)
        return _add_plans(recipe, choose_toolchain(recipe, full_works=False), source, folder)
    return spec


def rebuild_engine(engine: Engine, recipe: Recipe | None = None, output: Path | None = None) -> Engine:
    """Build again from the engine's own checkpoint, with no calibration. By default in place."""
    recipe = recipe or engine.recipe
    for key in ("model", "weights", "quantization"):
        if getattr(recipe, key) != getattr(engine.manifest.recipe, key):
            raise InputError(
                f"rebuilding an engine keeps its checkpoint; to change `{key}`, build from a recipe"
            )
    engine.verify(CHECKPOINT, reread=False)
    return build_engine(recipe, engine.checkpoint.folder, output or engine.folder)


def _copy_checkpoint(source: Checkpoint, target: Path, *, with_code: bool) -> None:
    """Copy, never link: an engine must not change when the model's files do."""
    files = [path for path in model_files(source.folder) if with_code or path.suffix != ".py"]
    copy_model_files(files, source.folder, target)


def _list_files(folder: Path) -> dict[str, FileEntry]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {
        path.relative_to(folder).as_posix(): FileEntry(size=path.stat().st_size, sha256=digest)
        for path, digest in zip(paths, hash_files(paths), strict=True)
    }
