"""Which checkpoint a recipe asks for, and writing it."""

import json
import logging
from pathlib import Path
from typing import Any

from llmctl.quant.exclusions import excluded_modules, own_patterns
from llmctl.quant.settings import check_calibratable, check_quantizable, group_size, sample_count
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import QuantizationConfig, Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.fingerprint import fingerprint
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.formats.modelopt import quant_algo
from llmctl.runtime.checkpoint.module_patterns import matcher
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.data.corpus import check_calibration_texts, local_path
from llmctl.runtime.host import machine, staging
from llmctl.runtime.host.files import expand_path

logger = logging.getLogger(__name__)

EVEN_ROUTING_GAIN = 512
"""Random attention averages a sequence's tokens, until all of them pick the same experts. An embedding this
much larger keeps them apart. A tied head would then only ever repeat its input."""


def used_as_it_is(recipe: Recipe, source: Path) -> bool:
    """Whether the model's own folder is the checkpoint. Warns where it is not what the recipe says."""
    if recipe.weights == "random":
        return False
    wanted, found = recipe.quantization, Checkpoint.open(source)
    if wanted is None or _is_as_wanted(found, wanted):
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


def _is_as_wanted(found: Checkpoint, wanted: QuantizationConfig) -> bool:
    """A recipe that leaves the granularity alone is content with any."""
    if (wanted.algo, wanted.kv_cache) != (found.algo, found.kv_cache):
        return False
    if wanted.granularity not in ("tensor", found.storage and found.storage.granularity):
        return False
    excluded = matcher(own_patterns(wanted.exclude_modules, found.config))
    names = (name.rpartition(".") for name in found.tensors()) if wanted.exclude_modules else ()
    return not any(
        excluded(module) for module, _, kind in names if kind.startswith(("weight_scale", "scales"))
    )


def checkpoint_key(recipe: Recipe, source: Path) -> dict[str, Any]:
    """All that shapes what `quantize` writes, except the device: a CPU's result also serves a GPU."""
    pretrained, wanted = recipe.weights == "pretrained", recipe.quantization
    key: dict[str, Any] = {
        "model": fingerprint(hub.model_files(source, weights=pretrained)),
        "weights": recipe.weights,
        "formats": wanted and [wanted.algo, wanted.kv_cache, wanted.group_size],
    }
    if wanted and (wanted.granularity != "tensor" or wanted.exclude_modules):  # Older keys stay valid.
        key["modules"] = [wanted.granularity, sorted(set(wanted.exclude_modules))]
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
    source = source or hub.fetch_for(recipe, weights=pretrained)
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
            from llmctl.quant.child import calibrate_in_child, is_in_a_group
            from llmctl.quant.mtp import keep_mtp_head

            before, original = _file_versions(source), Checkpoint.open(source)
            (calibrate_in_child if is_in_a_group() else calibrate)(recipe, original, staged)
            keep_mtp_head(original, staged)
            if _file_versions(source) != before:  # `transformers` works on a view of them.
                raise InputError(f"{source} changed while it was being calibrated; run the command again")
            small = hub.model_files(source, weights=False)
            kept = [file for file in small if file.name not in ("config.json", QUANT_CONFIG)]
            hub.copy_model_files(kept, source, staged)
    return Checkpoint.open(expand_path(output))


def _file_versions(folder: Path) -> dict[Path, tuple[int, int]]:
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in hub.model_files(folder)}


def _declare_random(wanted: QuantizationConfig | None, source: Path, folder: Path) -> None:
    """Random weights are in ModelOpt's format, also for another program's checkpoint, unless it is MXFP4."""
    found = Checkpoint.open(source)
    routes = any(isinstance(block, ExpertsSpec) for layer in found.config.layers for block in layer.blocks)
    gain = EVEN_ROUTING_GAIN if routes and not found.config.tied_embeddings else 1
    random = {"seed": 0, "unequal_scales": True, "embedding_gain": gain}
    (folder / RANDOM_WEIGHTS).write_text(json.dumps(random))
    declared: dict[str, Any]
    if wanted:
        check_quantizable(wanted, found.config)
        declared = {"quant_algo": quant_algo(wanted.algo, wanted.granularity)}
        if wanted.algo == "int4_awq":
            declared["group_size"] = group_size(wanted, found.config)
        if excluded := excluded_modules(wanted.exclude_modules, found.config):
            declared["exclude_modules"] = excluded
    elif found.storage is None or found.storage.method in ("modelopt", "mxfp4"):
        return
    elif found.algo.startswith("int4"):
        declared = {"quant_algo": "W4A16_AWQ", "group_size": found.storage.group_size or -1}
    else:
        declared = {"quant_algo": quant_algo(found.algo, found.storage.granularity)}
    if not wanted and found.storage:
        declared["exclude_modules"] = found.storage.excluded
    declared["kv_cache_quant_algo"] = quant_algo((wanted or found).kv_cache, "tensor")
    (folder / QUANT_CONFIG).write_text(json.dumps({"quantization": declared}, indent=2))
