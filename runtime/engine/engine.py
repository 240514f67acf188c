"""An engine folder: opening it, verifying it, and starting an executor on it."""

import logging
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.choice import Choice, choose_backend
from llmctl.runtime.artifact.manifest import CHECKPOINT, PLANS, Manifest
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host import machine
from llmctl.runtime.host.store import file_digest
from llmctl.runtime.host.team import ALONE, Team
from llmctl.runtime.parallel.launch import start_ranks
from llmctl.runtime.plugins.user import with_plugins

if TYPE_CHECKING:
    from llmctl.runtime.executor.executor import Executor
    from llmctl.runtime.executor.runner import Runner
    from llmctl.runtime.parallel.leader import Leader
    from llmctl.runtime.scheduler.memory_plan import MemoryPlan

logger = logging.getLogger(__name__)

LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width")


@dataclass(frozen=True)
class Engine:
    folder: Path
    manifest: Manifest
    checkpoint: Checkpoint

    @classmethod
    def open(cls, folder: Path, *, check_plans: bool = True) -> "Engine":
        """Read the manifest and check each file's size. `verify` also checks what the files hold."""
        folder = Path(folder).expanduser().absolute()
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
                if (name := f"{part}/{path.name}") not in manifest.files:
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

    def start(self, recipe: Recipe | None = None, ranks: "Leader | None" = None) -> "Executor":
        """Load the engine. `recipe` may choose the back end and the `runtime` keys, and lower the limits.

        The ranks of a `tensor_parallel_size` above 1 are started or joined, unless they are given.
        """
        recipe = self._within_limits(recipe or self.recipe)
        if ranks or recipe.build.tensor_parallel_size > 1:
            return start_ranks(self, recipe, ranks)

        from llmctl.runtime.executor.executor import Executor
        from llmctl.runtime.text.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self.checkpoint.folder, recipe.trust_remote_code)
        return Executor(*self.load(recipe, ALONE), tokenizer)

    def load(self, recipe: Recipe, team: Team) -> "tuple[Runner, MemoryPlan]":
        """This rank's part of `start`."""
        checkpoint = with_plugins(self.checkpoint, self.manifest.recipe.build.plugins)
        checkpoint = checkpoint.split(team.size)[team.rank]

        from llmctl.runtime.backends.device import default_device
        from llmctl.runtime.engine.tensorrt_start import tensorrt_factory
        from llmctl.runtime.executor.start import start_runner

        device, plans = default_device(), self.manifest.plans
        gpu = machine.find_gpu() if device.type == "cuda" else None
        choices = team.gather(self._choose_backend(recipe, gpu))
        choice = next((choice for choice in choices if choice.backend == "torch"), choices[0])
        logger.info("Back end: %s, because %s", choice.backend, choice.reason)
        if choice.backend == "torch" or plans is None or gpu is None:
            return start_runner(checkpoint, recipe, None, device, team)
        factory = tensorrt_factory(self, plans, gpu, may_fall_back=recipe.backend == "auto", team=team)
        recipe = recipe.model_copy(update={"dtype": plans.dtype})
        return start_runner(checkpoint, recipe, factory, device, team)

    def _choose_backend(self, recipe: Recipe, gpu: machine.Gpu | None) -> Choice:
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

    def _within_limits(self, recipe: Recipe) -> Recipe:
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
