"""An engine folder: opening it, verifying it, and what it lets a recipe ask for."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.choice import Choice, choose_backend
from llmctl.runtime.artifact.manifest import CHECKPOINT, PLANS, Manifest
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host.digests import remembered_digests
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.host.machine import Gpu

LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width")


@dataclass(frozen=True)
class EngineFolder:
    folder: Path
    manifest: Manifest
    checkpoint: Checkpoint

    @classmethod
    def open(cls, folder: Path, *, check_plans: bool = True, reread: bool = False) -> Self:
        """Read the manifest, and refuse a folder whose files differ from it.

        A file is read on its first use on this machine and after it has changed, or always with `reread`.
        """
        folder = expand_path(folder).absolute()
        manifest = Manifest.read(folder)
        _verify(folder, manifest, "" if check_plans else CHECKPOINT, reread)
        return cls(folder, manifest, Checkpoint.open(folder / CHECKPOINT))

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

    def with_run_settings(self, other: Recipe) -> Recipe:
        """Its recipe, with those keys of another that shape no engine."""
        return self.recipe.model_copy(
            update={key: getattr(other, key) for key in ("backend", "runtime", "bench")}
        )

    def verify(self, under: str = "", *, reread: bool = True) -> None:
        """Compare the files whose paths start with `under` with the manifest.

        Without `reread`, only those are read that have changed since they were last compared.
        """
        _verify(self.folder, self.manifest, under, reread)

    def choose_backend(self, recipe: Recipe, gpu: Gpu | None) -> Choice:
        """The back end that runs the recipe on that GPU, and why."""
        choice = choose_backend(recipe.backend, self.manifest.plans, gpu, recipe.dtype, self.rebuild_command)
        asked, built = recipe.build.tensor_parallel_size, self.manifest.recipe.build.tensor_parallel_size
        drafts = recipe.runtime.speculative_config
        with_mtp = drafts and drafts.decoding_type == "MTP"
        if choice.backend == "torch" or (asked == built and not with_mtp):
            return choice
        problem = (
            "MTP speculation reads hidden states, which the plans don't give out"
            if with_mtp
            else f"the plans are for a tensor_parallel_size of {built}, not {asked}; "
            f"`{self.rebuild_command} --set build.tensor_parallel_size={asked}` rebuilds them"
        )
        if recipe.backend == "tensorrt":
            raise InputError(f"the tensorrt back end can't run: {problem}")
        return Choice("torch", problem)

    def within_limits(self, recipe: Recipe) -> Recipe:
        """The recipe with its `max_seq_len` filled in. Refuses one that asks for more than was built."""
        config, built = self.checkpoint.config, self.manifest.recipe.build
        for key in ("targets", "library", "plugin_config", "plugins"):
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


def _verify(folder: Path, manifest: Manifest, under: str, reread: bool) -> None:
    files = {name: entry for name, entry in manifest.files.items() if name.startswith(under)}
    try:
        for name, entry in files.items():
            _check_size(folder, name, entry.size)
        for part in (CHECKPOINT, PLANS):
            for path in (folder / part).rglob("*"):
                name = path.relative_to(folder).as_posix()
                hidden = "/." in name or "/_" in name
                if name.startswith(under) and name not in files and not hidden and not path.is_dir():
                    raise InputError(f"{path} is not in the manifest; move it out of the engine folder")
        digests = remembered_digests([folder / name for name in files], reread=reread)
    except OSError as error:
        raise InputError(f"{error.filename or folder} can't be read: {error.strerror}") from None
    for name, digest in zip(files, digests, strict=True):
        if digest != files[name].sha256:
            raise _damaged(folder, name, "is altered: its digest is not the manifest's")


def _check_size(folder: Path, name: str, expected: int) -> None:
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
        raise _damaged(folder, name, "is a link that leads out of the engine folder")
    if not path.is_file():
        raise _damaged(folder, name, "is missing")
    if (size := path.stat().st_size) != expected:
        how = "truncated" if size < expected else "altered"
        raise _damaged(folder, name, f"is {how}: it has {size:,} bytes, not {expected:,}")


def _rebuild_command(folder: Path) -> str:
    return f"llmctl build --engine {shlex.quote(str(folder))}"


def _damaged(folder: Path, name: str, how: str) -> InputError:
    remedy = "copy the engine again, or build it again from its recipe"
    if name.startswith(f"{PLANS}/"):
        remedy = f"`{_rebuild_command(folder)}` rebuilds the plans"
    return InputError(f"{folder / name} {how}; {remedy}")
