"""What `llmctl quantize` and `llmctl build` do. Each returns what its command prints as JSON."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.api.selection import Selection
from llmctl.quant.record import FILE
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import expand_path, read_json


def quantize(selection: Selection, output: Path | None = None) -> dict[str, Any]:
    """With no recipe to say otherwise, this means FP8."""
    if not selection.recipe:
        selection = replace(selection, overrides=["quantization.algo=fp8", *(selection.overrides or ())])
    recipe, opened = selection.load()
    if opened:
        raise InputError(f"{selection.model} is an engine; its checkpoint is {opened.checkpoint.folder}")
    checkpoint = pipeline.checkpoint_for(recipe, expand_path(output) if output else None)
    return {
        "checkpoint": str(checkpoint.folder.absolute()),
        "algo": checkpoint.algo,
        "kv_cache": checkpoint.kv_cache,
        "calibration": read_json(checkpoint.folder / FILE, required=False) or None,
    }


def build(selection: Selection, output: Path | None = None) -> dict[str, Any]:
    recipe, opened = selection.load(to_build=True)
    engine = pipeline.build(recipe, opened, expand_path(output) if output else None)
    return {"engine": str(engine.folder), "targets": engine.manifest.targets}
