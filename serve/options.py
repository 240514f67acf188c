"""What `llmctl serve` is told, checked before any work. Imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmctl.api.arguments import expecting_adapters
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.peft_config import PeftConfig
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import expand_path


@dataclass(frozen=True)
class Served:
    """One engine, and the names under which requests find it."""

    recipe: Recipe
    engine: Path | None
    """None if the recipe's engine is to be found in the cache, or built."""
    name: str
    adapters: dict[str, Path]
    max_queue: int

    @classmethod
    def of(
        cls, recipe: Recipe, opened: Engine | None, name: str | None, loras: Sequence[str], max_queue: int
    ) -> "Served":
        """`loras` are written as NAME=DIR."""
        name, adapters = name or recipe.model, {}
        for lora in loras:
            own_name, _, folder = lora.partition("=")
            if not (own_name and folder):
                raise InputError(f"--lora takes a name and a folder, as in sql=./adapter, not {lora!r:.200}")
            if own_name == name or own_name in adapters:
                raise InputError(f"--lora: two models are named {own_name!r}; give each its own name")
            adapters[own_name] = PeftConfig.read(expand_path(folder).absolute()).folder
        if not all(each.isprintable() for each in (name, *adapters)):
            raise InputError("a model's name must be printable text; see --served-model-name and --lora")
        # A chat seldom names max_tokens, and would then reserve blocks for the whole context.
        if "capacity_scheduler_policy" not in recipe.runtime.scheduler_config.model_fields_set:
            policy = {"runtime.scheduler_config.capacity_scheduler_policy": "MAX_UTILIZATION"}
            recipe = load_recipe(recipe, values=policy)
        recipe = expecting_adapters(recipe, opened) if adapters else recipe
        return cls(recipe, opened.folder if opened else None, name, adapters, max_queue)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.adapters]


@dataclass(frozen=True)
class HttpOptions:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    drain_seconds: int
