"""From `LLM`'s keywords to a recipe."""

from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.builder.targets import choose_toolchain
from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.machine import find_gpu

ALIASES = {"build_config": "build", "cuda_graph_config": "runtime.cuda_graph_config"}
"""TensorRT-LLM's names."""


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
    sections = {ALIASES.get(name, name): value for name, value in options.items()}
    values = {name: sections.pop(name) for name in Recipe.model_fields if name in sections}
    if isinstance(values.get("quantization"), str):
        values["quantization"] = {"algo": values["quantization"]}
    if model is not None and engine is None:
        values["model"] = model
    # A limit is in both sections. It shapes the build unless that is given, or done already.
    built = engine is not None or "build" in values
    for name, value in sections.items():
        if name in RuntimeConfig.model_fields and (built or name not in BuildConfig.model_fields):
            name = f"runtime.{name}"
        elif name in BuildConfig.model_fields:
            name = f"build.{name}"
        values[name] = value
    return load_recipe(recipe, extra_options=extra_options, values=values), engine


def expecting_adapters(recipe: Recipe, opened: Engine | None) -> Recipe:
    """The recipe of a command that is known to use adapters. It builds again only if plans would run here."""
    values: dict[str, Any] = {"runtime.max_loras": recipe.runtime.loras_a_step}
    if not opened and find_gpu() and not isinstance(choose_toolchain(recipe), str):
        values["build.enable_lora"] = True
    return load_recipe(recipe, values=values)
