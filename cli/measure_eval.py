"""`llmctl eval`."""

from typing import Annotated

import typer

from llmctl.cli.measure_output import OutputFlags, RequireOption
from llmctl.cli.options import RecipeFlags

LARGEST_COUNT = 10**9


def evaluate(
    source: RecipeFlags,
    *,
    task: Annotated[
        str, typer.Option(metavar="NAME", help="perplexity, rouge, or agreement with the unquantized model.")
    ] = "perplexity",
    dataset: Annotated[
        str, typer.Option(metavar="D", help="A file, a folder or a hub set.")
    ] = "cnn_dailymail",
    samples: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=LARGEST_COUNT,
            help="How many texts. Default: all of a file, 64 of a hub set.",
        ),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, max=LARGEST_COUNT, help="Score this many tokens of each text. Default: 512."
        ),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="The model to agree with. Default: the recipe's."),
    ] = None,
    require: RequireOption = None,
    output: OutputFlags,
) -> None:
    """Measure an engine's accuracy on real text."""
    from llmctl.api import evaluation

    output.check({"the data set": dataset})
    report = evaluation.evaluate(
        source.selection(),
        task,
        dataset,
        samples=samples,
        max_length=max_length,
        reference=reference,
        require=require or (),
    )
    output.deliver(report)
