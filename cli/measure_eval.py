"""`llmctl eval`."""

from typing import Annotated

import typer

from llmctl.cli.measure_output import ReportOption, RequireOption, deliver, report_files
from llmctl.cli.options import (
    BackendOption,
    EngineOption,
    ExtraOptionsOption,
    JsonOption,
    ModelOption,
    RecipeOption,
    SetOption,
    meet_ranks,
    select_recipe,
)
from llmctl.recipes.errors import InputError


def evaluate(
    recipe: RecipeOption = None,
    engine: EngineOption = None,
    model: ModelOption = None,
    backend: BackendOption = None,
    overrides: SetOption = None,
    extra_options: ExtraOptionsOption = None,
    task: Annotated[
        str, typer.Option(metavar="NAME", help="perplexity, rouge, or agreement with the unquantized model.")
    ] = "perplexity",
    dataset: Annotated[
        str, typer.Option(metavar="D", help="A file, a folder or a hub set.")
    ] = "cnn_dailymail",
    samples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many texts. Default: all of a file, 64 of a hub set."),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="Score this many tokens of each text. Default: 512."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="The model to agree with. Default: the recipe's."),
    ] = None,
    require: RequireOption = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure an engine's accuracy on real text."""
    from llmctl.api import pipeline
    from llmctl.bench import evaluation
    from llmctl.bench.gates import SCORES, Gate, eval_metrics

    task = task.lower()
    if task not in SCORES:
        raise InputError(f"--task {task}: expected one of {', '.join(SCORES)}")
    if reference and task != "agreement":
        raise InputError("--reference belongs to --task agreement")
    if max_length and task == "rouge":
        raise InputError("--max-length does not apply to ROUGE, which takes 924 tokens in and 100 out")
    gates = [Gate.parse(text, eval_metrics(task), [f"--task {task}"]) for text in require or ()]
    files = report_files(report)
    chosen, opened = select_recipe(recipe, engine, model, backend, overrides, extra_options)
    meet_ranks(chosen, opened)
    data = evaluation.Task.read(task, dataset, samples, max_length or 512)
    result = evaluation.evaluate(data, pipeline.engine_for(chosen, opened), chosen, reference)
    deliver({**result, "gates": [gate.check(result) for gate in gates]}, files, as_json)
