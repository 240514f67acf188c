"""`llmctl quantize` and `llmctl build`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli import options
from llmctl.recipes.errors import InputError

OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="DIR",
        help="A new or empty folder, or an earlier output. Default: the cache.",
    ),
]


def quantize(
    recipe: options.RecipeOption = None,
    model: options.ModelOption = None,
    overrides: options.SetOption = None,
    output: OutputOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Calibrate a model and write a quantized checkpoint. Prints its folder."""
    from llmctl.api import pipeline
    from llmctl.quant.record import FILE
    from llmctl.runtime.host.files import read_json

    # With no recipe to say otherwise, this command means FP8.
    defaults = [] if recipe else ["quantization.algo=fp8"]
    chosen, opened = options.select_recipe(recipe, model=model, overrides=[*defaults, *(overrides or ())])
    if opened:
        raise InputError(f"{model} is an engine; its checkpoint is {opened.checkpoint.folder}")
    checkpoint = pipeline.checkpoint_for(chosen, output)
    result = {
        "checkpoint": str(checkpoint.folder.absolute()),
        "algo": checkpoint.algo,
        "kv_cache": checkpoint.kv_cache,
        "calibration": read_json(checkpoint.folder / FILE, required=False) or None,
    }
    print(json.dumps(result) if as_json else result["checkpoint"])


def build(
    recipe: options.RecipeOption = None,
    engine: options.EngineOption = None,
    model: options.ModelOption = None,
    backend: options.BackendOption = None,
    overrides: options.SetOption = None,
    extra_options: options.ExtraOptionsOption = None,
    output: OutputOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Build an engine, quantizing first if need be. Prints its folder.

    With --engine, build that engine again from its own checkpoint, with no calibration.
    """
    from llmctl.api import pipeline

    chosen, opened = options.select_recipe(
        recipe, engine, model, backend, overrides, extra_options, check_plans=False
    )
    built = pipeline.build(chosen, opened, output)
    result = {"engine": str(built.folder), "targets": built.manifest.targets}
    print(json.dumps(result) if as_json else built.folder)
