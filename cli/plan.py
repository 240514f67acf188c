"""`llmctl plan`."""

from typing import Annotated

import typer

from llmctl.cli.measure_output import OutputFlags
from llmctl.cli.options import JsonOption, RecipeFlags


def plan(
    source: RecipeFlags,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as h100 or rtx4090. Default: this machine's, else h100."),
    ] = None,
    isl: Annotated[int | None, typer.Option(metavar="N", min=1, help="Input tokens a request.")] = None,
    osl: Annotated[int | None, typer.Option(metavar="N", min=1, help="Output tokens a request.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say from config.json whether a model fits a GPU, for how many sequences, and at most how fast."""
    from llmctl.api.planning import plan_for

    OutputFlags(as_json=as_json).deliver(plan_for(source.selection(), gpu, isl, osl))
