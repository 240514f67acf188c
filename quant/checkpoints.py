"""Which checkpoint a recipe asks for, and writing it."""

import json
import logging
from pathlib import Path
from typing import Any

from llmctl.quant.settings import check_calibratable, group_size, sample_count
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import QuantizationConfig, Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.fingerprint import fingerprint
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.formats.fp8 import Fp8MethodStorage
from llmctl.runtime.checkpoint.formats.modelopt import ALGO_NAMES
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.data.corpus import check_calibration_texts, local_path
from llmctl.runtime.host import machine, staging
from llmctl.runtime.host.files import expand_path

logger = logging.getLogger(__name__)


def used_as_it_is(recipe: Recipe, source: Path) -> bool:
    """Whether the model's own folder is the checkpoint. Warns where it is not what the recipe says."""
    if recipe.weights == "random":
        return False
    wanted, found = recipe.quantization, Checkpoint.open(source)
    if wanted is None or (wanted.algo, wanted.kv_cache) == (found.algo, found.kv_cache):
        return True
    if (found.algo, found.kv_cache, found.random_seed) == ("none", "none", None):
        return False
    if found.algo == "none" and wanted.algo != "none":
        raise InputError(f"{recipe.model} can't be quantized further; name the model that it was made from")
    hint = "; runtime.kv_cache_config.dtype: fp8 gives an uncalibrated FP8 KV cache"
    logger.warning(
        "%s is already quantized (algo: %s, kv_cache: %s) and is used as it is, not as the recipe says%s",
        recipe.model,
        found.algo,
        found.kv_cache,
        hint if found.kv_cache == "none" and wanted.kv_cache == "fp8" else "",
    )
    return True


def checkpoint_key(recipe: Recipe, source: Path) -> dict[str, Any]:
    """All that shapes what `quantize` writes, except the device: a CPU's result also serves a GPU."""
    pretrained, wanted = recipe.weights == "pretrained", recipe.quantization
    key = {
        "model": fingerprint(hub.model_files(source, weights=pretrained)),
        "weights": recipe.weights,
        "formats": wanted and [wanted.algo, wanted.kv_cache, wanted.group_size],
    }
    if not (pretrained and wanted):
        return key
    calibration = wanted.calibration.to_dict()
    if calibration["dataset"] != "self" and (path := local_path(calibration["dataset"])):
        if not path.exists():
            raise InputError(f"quantization.calibration.dataset: {path} does not exist")
        files = [file for file in sorted(path.rglob("*")) if file.is_file()] if path.is_dir() else [path]
        calibration["dataset"] = fingerprint(files)
    return {
        **key,
        "calibration": calibration,
        "trust_remote_code": recipe.trust_remote_code,
        "modelopt": machine.version_of("nvidia-modelopt"),
    }


def quantize(recipe: Recipe, output: Path, source: Path | None = None) -> Checkpoint:
    """Write the recipe's checkpoint, whole or not at all. `source` is the model's folder, if known."""
    pretrained = recipe.weights == "pretrained"
    source = source or hub.fetch_model(
        recipe.model, weights=pretrained, trust_remote_code=recipe.trust_remote_code
    )
    with staging.staged_folder(output) as staged:
        if not pretrained:
            hub.copy_model_files(hub.model_files(source, weights=False), source, staged)
            _declare_random(recipe.quantization, source, staged)
        elif used_as_it_is(recipe, source):
            hub.copy_model_files(hub.model_files(source), source, staged)
        else:
            assert recipe.quantization
            wanted = recipe.quantization.calibration
            if wanted.dataset != "self":
                check_calibration_texts(wanted.dataset, sample_count(recipe.quantization, "cuda"))
            check_calibratable(recipe.quantization, ModelConfig.from_folder(source))

            from llmctl.quant.calibration import calibrate

            before = _file_versions(source)
            calibrate(recipe, Checkpoint.open(source), staged)
            if _file_versions(source) != before:  # `transformers` works on a view of them.
                raise InputError(f"{source} changed while it was being calibrated; run the command again")
            small = hub.model_files(source, weights=False)
            kept = [file for file in small if file.name not in ("config.json", QUANT_CONFIG)]
            hub.copy_model_files(kept, source, staged)
    return Checkpoint.open(expand_path(output))


def _file_versions(folder: Path) -> dict[Path, tuple[int, int]]:
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in hub.model_files(folder)}


def _declare_random(wanted: QuantizationConfig | None, source: Path, folder: Path) -> None:
    """Random weights are in ModelOpt's format, also for the shape of another program's checkpoint.

    FP8 in blocks is the exception, since ModelOpt's format has nothing that runs the same kernels.
    """
    (folder / RANDOM_WEIGHTS).write_text(json.dumps({"seed": 0}))
    found = Checkpoint.open(source)
    if isinstance(found.storage, Fp8MethodStorage) and found.storage.in_blocks and not wanted:
        return
    if wanted:
        algo: str = wanted.algo
        kv_cache: str = wanted.kv_cache
        size = group_size(wanted, found.config) if algo == "int4_awq" else None
    elif found.storage:
        algo, kv_cache = "fp8" if found.algo == "fp8" else "int4_awq", found.kv_cache
        size = None if algo == "fp8" else found.storage.group_size or -1
    else:
        return
    declared = {"quant_algo": ALGO_NAMES.get(algo), "kv_cache_quant_algo": ALGO_NAMES.get(kv_cache)}
    groups = {"group_size": size} if size else {}
    (folder / QUANT_CONFIG).write_text(json.dumps({"quantization": {**declared, **groups}}, indent=2))
