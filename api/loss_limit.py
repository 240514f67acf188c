"""Holding a checkpoint to `quantization.max_perplexity_increase`, which is no part of the cache's key."""

import logging
from pathlib import Path

from llmctl.quant.record import FILE, CalibrationRecord
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint

logger = logging.getLogger(__name__)

KEY = "quantization.max_perplexity_increase"


def require_checkable(recipe: Recipe, source: Path) -> None:
    """For a model that will not be calibrated. If it is quantized, the limit needs an earlier measurement."""
    wanted = recipe.quantization
    if wanted is None or wanted.max_perplexity_increase is None:
        return
    if recipe.weights == "random":
        if (wanted.algo, wanted.kv_cache) != ("none", "none"):
            raise InputError(
                f"{KEY} can't be checked, since random weights have no perplexity to lose; "
                f"remove the key (--set {KEY}=null), or use the pretrained weights"
            )
        return
    found = Checkpoint.open(source)
    if (found.algo, found.kv_cache) != ("none", "none") and not CalibrationRecord.read(source):
        raise InputError(
            f"{KEY} can't be checked, since {recipe.model} is already quantized and has no {FILE} from "
            f"llmctl; name the unquantized model, or remove the key (--set {KEY}=null) and gate with "
            "`llmctl eval --task agreement --reference UNQUANTIZED --require 'perplexity_ratio<=1.05'`"
        )


def review(recipe: Recipe, checkpoint: Path, *, cached: bool) -> None:
    """Say what quantizing cost, and raise if that is more than the recipe allows."""
    wanted, record = recipe.quantization, CalibrationRecord.read(checkpoint)
    if wanted and record:
        if cached and record.fallback_from:
            logger.warning(
                "it was calibrated on the model's own samples, since %s could not be reached; "
                "to try that again, empty the cache with `llmctl cache prune --all`",
                record.fallback_from,
            )
        record.judge(wanted)
    elif wanted and wanted.max_perplexity_increase is not None:
        logger.warning("%s has no effect, since nothing is quantized", KEY)
