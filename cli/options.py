"""The flags that several commands share, and what they select."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from llmctl.api.selection import Selection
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


@dataclass(frozen=True)
class RecipeFlags:
    recipe: RecipeOption = None
    engine: EngineOption = None
    model: ModelOption = None
    backend: BackendOption = None
    overrides: SetOption = None
    extra_options: ExtraOptionsOption = None

    def selection(self) -> "Selection":
        from llmctl.api.selection import Selection

        return Selection(**vars(self))


def select_recipe(*flags: Any) -> "tuple[Recipe, Engine | None]":
    """The recipe and the engine for flags in the order of `RecipeFlags`."""
    return RecipeFlags(*flags).selection().load()


def meet_ranks(recipe: "Recipe", opened: "Engine | None") -> None:
    from llmctl.api import selection

    selection.meet_ranks(recipe, opened)
