"""`llmctl quantize` and `llmctl build`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli import options
from llmctl.runtime.host.terminal import printable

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
    revision: options.RevisionOption = None,
    overrides: options.SetOption = None,
    output: OutputOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Calibrate a model and write a quantized checkpoint. Prints its folder."""
    from llmctl.api import steps

    source = options.RecipeFlags(recipe, model=model, revision=revision, overrides=overrides)
    result = steps.quantize(source.selection(), output)
    print(json.dumps(result) if as_json else printable(result["checkpoint"]))


def build(
    source: options.RecipeFlags, output: OutputOption = None, as_json: options.JsonOption = False
) -> None:
    """Build an engine, quantizing first if need be. Prints its folder.

    With --engine, build that engine again from its own checkpoint, with no calibration.
    """
    from llmctl.api import steps

    result = steps.build(source.selection(), output)
    print(json.dumps(result) if as_json else printable(result["engine"]))
