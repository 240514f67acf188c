"""`llmctl recipes`."""

import json
import logging
import sys
from typing import Annotated

import typer

from llmctl.cli import options
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.terminal import printable

logger = logging.getLogger(__name__)

HELP = "List, show, check and import recipes."

_RECIPES = typer.Argument(
    metavar="R", help="A YAML file, or a shipped recipe.", autocompletion=options.complete_recipe
)


def list_recipes(as_json: options.JsonOption = False) -> None:
    """List the shipped recipes."""
    from llmctl.recipes.loader import load_recipe, shipped_recipes

    rows = [
        {
            "name": file.name,
            "model": load_recipe(file).model,
            "description": file.read_text(encoding="utf-8").splitlines()[0].removeprefix("# "),
            "path": str(file),
        }
        for file in shipped_recipes()
    ]
    width = max(len(row["name"]) for row in rows)
    print(
        json.dumps(rows) if as_json else "\n".join(f"{r['name']:{width}}  {r['description']}" for r in rows)
    )


def show(
    recipe: Annotated[str, _RECIPES],
    changes: options.RecipeChanges,
    as_json: options.JsonOption = False,
) -> None:
    """Print a recipe with every default filled in. Redirect it to a file to start your own."""
    from llmctl.recipes.document import to_yaml

    values = changes.selection(recipe=recipe).load()[0].to_dict()
    print(json.dumps(values) if as_json else to_yaml(values).rstrip())


def check(
    recipes: Annotated[list[str], _RECIPES],
    changes: options.RecipeChanges,
    as_json: options.JsonOption = False,
) -> None:
    """Report what is wrong in recipes and in the local models that they name. Nothing is downloaded."""
    from llmctl.api.check import problems_of

    problems = []
    for recipe in recipes:
        found = problems_of(changes.selection(recipe=recipe))
        problems += found
        if as_json:
            print(json.dumps({"recipe": recipe, "problems": found}))
        elif not found:
            print(printable(f"{recipe}: ok"))
    if problems:
        raise InputError("\n".join(problems))


def import_commands(
    commands: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND",
            help="In quotes: quantize.py, trtllm-build, trtllm-bench, trtllm-serve or vllm serve.",
        ),
    ],
    model: options.ModelOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print the recipe that other tools' command lines amount to, and list what it can't hold."""
    from llmctl.api.compat import command_lines
    from llmctl.recipes.document import to_yaml

    imported = command_lines.import_commands("\n".join(commands), model)
    if as_json:
        print(json.dumps(imported._asdict()))
        return
    lost = [f"not carried over: {line}" for line in imported.not_carried]
    for line in (f"Use it with: {imported.command}", *lost):
        print("#", printable(" ".join(line.split())))
    print(to_yaml(imported.recipe).rstrip())
    for line in () if sys.stdout.isatty() else lost:
        logger.warning("%s", line)


COMMANDS = {"list": list_recipes, "show": show, "check": check, "import": import_commands}
