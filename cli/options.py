"""The flags that several commands share, and what they select."""

import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmctl.recipes.errors import InputError

if TYPE_CHECKING:
    from llmctl.recipes.schema import Recipe
    from llmctl.runtime.engine import Engine

PANEL = "Recipe"


def complete_recipe(incomplete: str) -> list[str]:
    from llmctl.recipes.loader import shipped_recipes

    names = [*(file.name for file in shipped_recipes()), *glob.glob(f"{glob.escape(incomplete)}*.y*ml")]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]


RecipeOption = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        "-r",
        metavar="R",
        help="A YAML file, or a shipped recipe.",
        autocompletion=complete_recipe,
        rich_help_panel=PANEL,
    ),
]
EngineOption = Annotated[
    Path | None, typer.Option("--engine", metavar="DIR", help="An engine folder.", rich_help_panel=PANEL)
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME_OR_DIR", help="A hub name or a folder.", rich_help_panel=PANEL),
]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", metavar="NAME", help="auto, tensorrt or torch.", rich_help_panel=PANEL),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a dotted key. Repeatable.", rich_help_panel=PANEL),
]
ExtraOptionsOption = Annotated[
    Path | None,
    typer.Option(
        "--extra-options", metavar="FILE", help="YAML merged into `runtime`.", rich_help_panel=PANEL
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def meet_ranks(recipe: "Recipe", opened: "Engine | None") -> None:
    """Under torchrun, leave the rest of a command to rank 0, which alone reads input and gives results."""
    from llmctl.api import pipeline
    from llmctl.runtime.parallel.torchrun import World

    if world := World.find():
        world.require_size(recipe.build.tensor_parallel_size)
    pipeline.meet_ranks(recipe, opened)


def select_recipe(
    recipe: str | None = None,
    engine: Path | None = None,
    model: str | None = None,
    backend: str | None = None,
    overrides: list[str] | None = None,
    extra_options: Path | None = None,
    *,
    or_last_built: bool = False,
    check_plans: bool = True,
) -> "tuple[Recipe, Engine | None]":
    """The recipe that the flags describe, and the engine if they name one. Nothing heavy is imported.

    With `or_last_built`, no flags mean the engine last built in this folder, else fp8.yaml.
    """
    from llmctl.api import pipeline
    from llmctl.recipes.loader import load_recipe

    source: Recipe | str | None = recipe
    opened = None
    if engine and (recipe or model):
        raise InputError(f"--engine and {'--recipe' if recipe else '--model'} both say what to use; give one")
    if not (engine or recipe or model):
        if not or_last_built:
            raise InputError("say what to use, for example --recipe fp8.yaml or --model NAME_OR_DIR")
        source, opened = pipeline.last_built()
    if model and not recipe and pipeline.is_engine(model):
        engine, model = Path(model), None
    if engine:
        source, opened = pipeline.open_engine(engine, check_plans=check_plans)
    values = {key: value for key, value in (("model", model), ("backend", backend)) if value is not None}
    return load_recipe(source, extra_options=extra_options, values=values, overrides=overrides or ()), opened
