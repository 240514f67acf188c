"""From `LLM`'s keywords to a recipe."""

from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.api.compat.loading import Loaded, load
from llmctl.api.compat.quantization import require_stored
from llmctl.builder.targets import choose_toolchain
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.machine import find_gpu


def resolve_arguments(
    model: str | Path | None,
    recipe: str | Path | Recipe | None,
    extra_options: str | Path | None,
    options: dict[str, Any],
) -> tuple[Recipe, Engine | None]:
    """The recipe, and the engine if `model` is an engine's folder."""
    engine = None
    if model is not None and pipeline.is_engine(model):
        if recipe is not None:
            raise InputError(f"{model} is an engine, which has its own recipe; leave `recipe` out")
        recipe, engine = pipeline.open_engine(Path(model))
    elif model is not None:
        options = {**options, "model": model}
    loaded = load(recipe, extra_options, options, built=engine is not None)
    return accepted(loaded, engine, may_download=True), engine


def accepted(loaded: Loaded, engine: Engine | None, *, may_download: bool) -> Recipe:
    """The recipe, once its checkpoint is of the format that the options say. Logs their notes."""
    recipe = loaded.recipe
    if loaded.stored and (engine or may_download or expand_path(recipe.model).is_dir()):
        checkpoint = engine.checkpoint if engine else Checkpoint.open(hub.fetch_for(recipe, weights=False))
        while loaded.stored:
            require_stored(checkpoint, *loaded.stored.popitem())
    loaded.log_notes()
    return recipe


def expecting_adapters(recipe: Recipe, opened: Engine | None) -> Recipe:
    """The recipe of a command that is known to use adapters. It builds again only if plans would run here."""
    values: dict[str, Any] = {"runtime.max_loras": recipe.runtime.loras_a_step}
    if not opened and find_gpu() and not isinstance(choose_toolchain(recipe), str):
        values["build.enable_lora"] = True
    return load_recipe(recipe, values=values)
