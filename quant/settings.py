"""What a recipe's quantization settings mean for a model, and whether they suit it."""

from llmctl.quant.exclusions import excluded_modules, quantized_units
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import QuantizationConfig, Recipe
from llmctl.runtime.checkpoint.blocks.clamped_experts import ClampedExpertsSpec
from llmctl.runtime.checkpoint.blocks.delta_net import DeltaNetSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.formats.base import Storage

AUTO_SAMPLES = {"cpu": 16, "cuda": 512}


def sample_count(wanted: QuantizationConfig, device: str) -> int:
    """AWQ multiplies each sample a dozen times, and its means need less text than maxima do."""
    if wanted.calibration.samples != "auto":
        return wanted.calibration.samples
    return AUTO_SAMPLES[device] // (4 if wanted.algo == "int4_awq" else 1)


def planned_storage(recipe: Recipe, source: Checkpoint) -> Storage | None:
    """How the weights will be stored, as far as the model's config and the recipe say."""
    wanted = recipe.quantization
    if wanted is None or (source.storage and recipe.weights == "pretrained"):
        return source.storage
    excluded = tuple(excluded_modules(wanted.exclude_modules, source.config))
    return Storage("modelopt", wanted.algo, granularity=wanted.granularity, excluded=excluded)


def check_quantizable(wanted: QuantizationConfig, model: ModelConfig) -> None:
    """Refuses, before any work, what no checkpoint of this model can be, even with random weights."""
    excluded_modules(wanted.exclude_modules, model)
    if wanted.algo == "int4_awq":
        group_size(wanted, model)
    if wanted.granularity != "tensor" and isinstance(model.layers[0].feed_forward, ClampedExpertsSpec):
        raise InputError(
            f"quantization.granularity: ModelOpt can't scale gpt-oss's experts by {wanted.granularity}; "
            "use granularity: tensor"
        )
    if wanted.granularity != "block":
        return
    for unit in quantized_units(wanted.exclude_modules, model):
        if odd := [size for size in sorted(unit.depths | unit.widths) if size % 128]:
            raise InputError(
                f"quantization.granularity: blocks of 128 don't divide the width {odd[0]} of "
                f"{', '.join(unit.modules)}; use granularity: channel, or list those in exclude_modules"
            )


def check_calibratable(wanted: QuantizationConfig, model: ModelConfig) -> None:
    """Refuses, before any work, what calibration can't write for this model."""
    for kind, name in ((DeltaNetSpec, "delta nets"), (ExpertsSpec, "experts")):
        if wanted.algo == "int4_awq" and any(isinstance(block, kind) for block in model.block_counts):
            raise InputError(
                f"quantization.algo: int4_awq can't calibrate a model with {name}; use algo: fp8"
            )
    check_quantizable(wanted, model)


def group_size(wanted: QuantizationConfig, model: ModelConfig) -> int:
    """ModelOpt exports only whole groups."""
    if problem := model.algo_problem("int4_awq"):
        raise InputError(f"quantization.algo: {problem}; use algo: fp8")
    widths = sorted(
        {depth for unit in quantized_units(wanted.exclude_modules, model) for depth in unit.depths}
    )
    fitting = [size for size in (128, 64, 32) if not any(width % size for width in widths)]
    if fitting and wanted.group_size in ("auto", *fitting):
        return fitting[0] if wanted.group_size == "auto" else wanted.group_size
    size = 32 if wanted.group_size == "auto" else wanted.group_size
    raise InputError(
        f"quantization.group_size: groups of {size} don't divide this model's widths "
        f"({', '.join(map(str, widths))}); use {fitting[0] if fitting else 'algo: fp8'}"
    )
