"""From a command's flags and its `--sweep` to a recipe for each setting."""

import math
from dataclasses import replace
from typing import Any

from llmctl.api.selection import Selection, meet_ranks
from llmctl.bench.sweep import Setting
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine


def swept_recipes(
    selection: Selection, values: dict[str, Any], settings: list[Setting], *, or_last_built: bool = False
) -> tuple[list[Recipe], Engine | None]:
    """A recipe for each setting of the sweep, and the engine if they all run on one that is built already."""
    swept = settings[0].keys()
    fixed = {*values, *(name for name in ("backend", "model", "recipe") if getattr(selection, name))}
    if both := fixed & swept:
        raise InputError(
            f"{min(both).removeprefix('bench.')} is given by a flag and by --sweep; leave one out"
        )
    if values.get("bench.request_rate") == math.inf:
        values = {**values, "bench.request_rate": None}
    if "bench.dataset" in {*values, *swept}:  # The recipe's lengths are meant for its own workload.
        kept = {override.partition("=")[0].strip() for override in selection.overrides or ()}
        values = {**{key: None for key in ("bench.isl", "bench.osl") if key not in kept}, **values}
    loaded = {
        name: replace(selection, recipe=name).load(or_last_built=or_last_built)
        for name in dict.fromkeys(setting.get("recipe", selection.recipe) for setting in settings)
    }
    recipes, opened = [], None
    for setting in settings:
        source, opened = loaded[setting.get("recipe", selection.recipe)]
        varied = [f"{key}={value}" for key, value in setting.items() if key != "recipe"]
        recipes.append(load_recipe(source, values=values, overrides=varied))
        meet_ranks(recipes[-1], opened)
    return recipes, opened
