"""`llmctl eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from llmctl.cli.measure_output import OutputFlags, RequireOption
from llmctl.cli.options import RecipeFlags

LARGEST_COUNT = 10**9


def _harness(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="lm-evaluation-harness", **options)


@dataclass(frozen=True)
class HarnessFlags:
    lm_eval: Annotated[str | None, _harness("Run these of its tasks.", metavar="TASK[,TASK]")] = None
    include_path: Annotated[Path | None, _harness("A folder of your own tasks.", metavar="DIR")] = None
    num_fewshot: Annotated[
        int | None, _harness("Examples before a question. Default: the task's.", metavar="N", min=0, max=1000)
    ] = None
    apply_chat_template: Annotated[
        bool, _harness("Ask the questions as a chat.", "--apply-chat-template")
    ] = False


def evaluate(
    source: RecipeFlags,
    *,
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="perplexity (the default), rouge, or agreement with --reference."),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="D", help="A file, a folder or a hub set. Default: cnn_dailymail.")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=LARGEST_COUNT,
            help="How many texts, or questions of each task. Default: all of a file, 64 of a hub set.",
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
    harness: HarnessFlags,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Vary the recipe, or a key of it. Repeatable.")
    ] = None,
    require: RequireOption = None,
    output: OutputFlags,
) -> None:
    """Measure an engine's accuracy on real text, or on tasks of lm-evaluation-harness."""
    from llmctl.api import evaluation

    output.check({"the data set": dataset})
    report = evaluation.evaluate(
        source.selection(),
        task,
        dataset,
        samples=samples,
        max_length=max_length,
        reference=reference,
        harness=evaluation.HarnessOptions(**vars(harness)),
        sweeps=sweep or (),
        require=require or (),
    )
    output.deliver(report)
