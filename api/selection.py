"""From the ways in which a command names what to use, to a recipe and perhaps an engine. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.api.arguments import accepted
from llmctl.api.compat.loading import load
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.parallel.torchrun import World


@dataclass(frozen=True)
class Selection:
    """The values of the flags that the commands share."""

    recipe: str | None = None
    engine: Path | None = None
    model: str | None = None
    revision: str | None = None
    backend: str | None = None
    overrides: Sequence[str] | None = None
    extra_options: Path | None = None
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    tensor_parallel_size: int | None = None

    def load(self, *, or_last_built: bool = False, to_build: bool = False) -> tuple[Recipe, Engine | None]:
        """The recipe that the flags describe, and the engine if they name one.

        With `or_last_built`, naming nothing means the engine last built in this folder, else fp8.yaml.
        With `to_build`, an engine is about to be built again, so that its plans and limits do not bind.
        """
        recipe, engine, model = self.recipe, self.engine, self.model
        refuse_empty(recipe=recipe, model=model, revision=self.revision)
        if engine and (recipe or model):
            raise InputError(
                f"--engine and {'--recipe' if recipe else '--model'} both say what to use; give one"
            )
        if model and not recipe and pipeline.is_engine(expand_path(model)):
            engine, model = Path(model), None
        source: Recipe | str | None = recipe
        opened = None
        if engine:
            source, opened = pipeline.open_engine(expand_path(engine), check_plans=not to_build)
        elif not (recipe or model):
            if not or_last_built:
                raise InputError("say what to use, for example --recipe fp8.yaml or --model NAME_OR_DIR")
            source, opened = pipeline.last_built()
        given = {
            "model": model,
            "revision": self.revision,
            "backend": self.backend,
            "build.tensor_parallel_size": self.tensor_parallel_size,
        }
        values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        for key in ("max_batch_size", "max_num_tokens", "max_seq_len"):
            if (limit := getattr(self, key)) and opened and not to_build:
                values[f"runtime.{key}"] = limit
            elif limit:
                values |= {f"build.{key}": limit, f"runtime.{key}": None}
        loaded = load(
            source, self.extra_options, values, self.overrides or (), built=bool(opened) and not to_build
        )
        return accepted(loaded, opened, may_download=False), opened


def refuse_empty(**flags: str | None) -> None:
    """An empty value is usually an unset shell variable, and must not stand for the flag's default."""
    for name, value in flags.items():
        if value == "":
            raise InputError(f"--{name} is empty; give it a value, or leave it out")


def meet_ranks(recipe: Recipe, opened: Engine | None) -> None:
    """Under torchrun, leave the rest of a command to rank 0, which alone reads input and gives results."""
    if world := World.find():
        world.require_size(recipe.build.tensor_parallel_size)
    pipeline.meet_ranks(recipe, opened)
