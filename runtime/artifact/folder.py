"""An engine folder: opening it, verifying it, and what it lets a recipe ask for."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.choice import Choice, choose_backend
from llmctl.runtime.artifact.manifest import CHECKPOINT, PLANS, Manifest
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.machine import Gpu
from llmctl.runtime.host.store import file_digest

LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width")


@dataclass(frozen=True)
class EngineFolder:
    folder: Path
    manifest: Manifest
    checkpoint: Checkpoint

    @classmethod
    def open(cls, folder: Path, *, check_plans: bool = True) -> Self:
        """Read the manifest and check each file's size. `verify` also checks what the files hold."""
        folder = expand_path(folder).absolute()
        manifest = Manifest.read(folder)
        for name, entry in manifest.files.items():
            path = folder / name
            if not check_plans and name.startswith(f"{PLANS}/"):
                continue
            if not path.resolve().is_relative_to(folder.resolve()):
                raise _damaged(folder, name, "is a link that leads out of the engine folder")
            if not path.is_file():
                raise _damaged(folder, name, "is missing")
            if (size := path.stat().st_size) != entry.size:
                how = "truncated" if size < entry.size else "altered"
                raise _damaged(folder, name, f"is {how}: it has {size:,} bytes, not {entry.size:,}")
        for part in (CHECKPOINT, PLANS) if check_plans else (CHECKPOINT,):
            for path in (folder / part).glob("[!._]*"):
                if (name := f"{part}/{path.name}") not in manifest.files and not path.is_dir():
                    raise InputError(f"{folder / name} is not in the manifest; remove it, or build again")
        try:
            return cls(folder, manifest, Checkpoint.open(folder / CHECKPOINT))
        except InputError:
            _verify(folder, manifest, CHECKPOINT)  # Damage is the likelier cause, and the clearer message.
            raise

    @property
    def recipe(self) -> Recipe:
        """The recipe that it was built from. A copy, which the caller may change."""
        return self.manifest.recipe.model_copy(deep=True)

    @property
    def rebuild_command(self) -> str:
        """The command that gives it plans for this machine, whatever its recipe names."""
        built = self.manifest.recipe.build
        resets = " --set build.targets=null" if built.targets else ""
        resets += " --set build.library=auto" if built.library != "auto" else ""
        return f"{_rebuild_command(self.folder)} --backend tensorrt{resets}"

    def verify(self, under: str = "") -> None:
        """Compare the files whose paths start with `under` with their digests."""
        _verify(self.folder, self.manifest, under)

    def choose_backend(self, recipe: Recipe, gpu: Gpu | None) -> Choice:
        """The back end that runs the recipe on that GPU, and why."""
        choice = choose_backend(recipe.backend, self.manifest.plans, gpu, recipe.dtype, self.rebuild_command)
        asked, built = recipe.build.tensor_parallel_size, self.manifest.recipe.build.tensor_parallel_size
        if choice.backend == "torch" or asked == built:
            return choice
        problem = (
            f"the plans are for a tensor_parallel_size of {built}, not {asked}; "
            f"`{self.rebuild_command} --set build.tensor_parallel_size={asked}` rebuilds them"
        )
        if recipe.backend == "tensorrt":
            raise InputError(f"the tensorrt back end can't run: {problem}")
        return Choice("torch", problem)

    def within_limits(self, recipe: Recipe) -> Recipe:
        """The recipe with its `max_seq_len` filled in. Refuses one that asks for more than was built."""
        config, built = self.checkpoint.config, self.manifest.recipe.build
        for key in ("targets", "library", "plugins"):
            if key in recipe.build.model_fields_set and getattr(recipe.build, key) != getattr(built, key):
                raise InputError(
                    f"build.{key} is fixed when an engine is built; "
                    f"change it with `{_rebuild_command(self.folder)} --set`"
                )
        for key in LIMITS:
            asked, most = getattr(recipe.build, key), getattr(built, key) or config.max_positions
            if asked is not None and asked > most:
                raise InputError(
                    f"build.{key} is {asked}, but the engine is built for at most {most}; lower it, or "
                    f"run `{_rebuild_command(self.folder)} --set build.{key}={asked}`"
                )
        build = recipe.build.model_copy(update={"max_seq_len": recipe.build.max_seq_len or built.max_seq_len})
        Limits.resolve(config, build, recipe.runtime)
        return recipe.model_copy(update={"build": build})


def _verify(folder: Path, manifest: Manifest, under: str) -> None:
    names = [name for name in manifest.files if name.startswith(under)]
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(file_digest, (folder / name for name in names)))
    for name, digest in zip(names, digests, strict=True):
        if digest != manifest.files[name].sha256:
            raise _damaged(folder, name, "is altered: its digest is not the manifest's")


def _rebuild_command(folder: Path) -> str:
    return f"llmctl build --engine {shlex.quote(str(folder))}"


def _damaged(folder: Path, name: str, how: str) -> InputError:
    remedy = "copy the engine again, or build it again from its recipe"
    if name.startswith(f"{PLANS}/"):
        remedy = f"`{_rebuild_command(folder)}` rebuilds the plans"
    return InputError(f"{folder / name} {how}; {remedy}")
