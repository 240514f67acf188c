"""The chain from a recipe to a checkpoint to an engine, with each result cached by what shapes it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl import __version__, builder, quant
from llmctl.api import cache, last_build, loss_limit, soundness
from llmctl.quant.settings import planned_storage
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import load_recipe
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import CHECKPOINT, MANIFEST
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.checkpoint.shard import check_divides
from llmctl.runtime.engine import Engine, ranks
from llmctl.runtime.host import machine, marker, staging, store
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.scheduler.speculation_checks import check_speculation

logger = logging.getLogger(__name__)

DEFAULT_RECIPE = "fp8.yaml"


def checkpoint_for(recipe: Recipe, output: Path | None = None) -> Checkpoint:
    """The recipe's checkpoint, from the cache if it is there, and copied to `output` if that is given."""
    if output:
        staging.check_replaceable(output := expand_path(output))
    source = _Source.of(recipe)
    folder = _checkpoint(recipe, source)
    if output and source.final:
        return quant.quantize(recipe, output, source.folder)
    if output and os.path.realpath(output) != os.path.realpath(folder):
        with staging.staged_copy(folder, marker.contents(folder), output):
            pass
    return Checkpoint.open(output or folder)


def engine_for(recipe: Recipe, opened: Engine | None = None) -> Engine:
    """The engine to run a recipe on: `opened`, once checked, else the cached one, built if need be."""
    meet_ranks(recipe, opened)
    return _engine_to_run(recipe, opened)


def meet_ranks(recipe: Recipe, opened: Engine | None) -> None:
    """Refuse more ranks than GPUs. Under torchrun only rank 0 returns: the others serve it, and then exit."""
    if (size := recipe.build.tensor_parallel_size) > 1:
        ranks.meet_ranks(size, lambda asked: opened or _engine_to_run(asked, None))


def _engine_to_run(recipe: Recipe, opened: Engine | None) -> Engine:
    if opened:
        _check_against(opened, recipe)
        return opened
    if recipe.backend == "tensorrt" and machine.find_gpu() is None:
        raise InputError(
            "the tensorrt back end can't run: it needs an NVIDIA GPU, and there is none here; "
            "use the torch back end, or only build the engine with `llmctl build`"
        )
    return _engine(recipe, needs_plans=builder.plans_could_run(recipe))


def build(recipe: Recipe, opened: Engine | None = None, output: Path | None = None) -> Engine:
    """What `llmctl build` does. An `opened` engine is built again from its own checkpoint."""
    if opened:
        _check_against(opened, recipe)
    elif output:
        staging.check_replaceable(expand_path(output))
    last_build.note_start()
    if opened:
        engine = builder.rebuild_engine(opened, recipe, output)
    else:
        engine = _engine(recipe)
        if output:
            engine = save_engine(engine, recipe, output)
        elif engine.with_run_settings(recipe) != engine.recipe:
            logger.info("Its manifest keeps the run settings it was first built with; --output saves these")
    last_build.note_result(engine, recipe)
    return engine


def save_engine(engine: Engine, recipe: Recipe, output: Path) -> Engine:
    """Copy an engine, with the recipe's run settings as its defaults. Its build limits stay.

    If a run had it built without the plans that it could not use, they are compiled now.
    """
    output = expand_path(output)
    manifest = engine.manifest.model_copy(update={"recipe": engine.with_run_settings(recipe)})
    if not manifest.plans and store.is_entry(engine.folder) and builder.build_key(manifest.recipe)["plans"]:
        return builder.rebuild_engine(engine, manifest.recipe, output)
    carried = [MANIFEST] if os.path.realpath(output) == os.path.realpath(engine.folder) else []
    staging.check_replaceable(output, carried)
    if (there := soundness.sound_engine(output)) and there.manifest == manifest:
        return there
    engine.verify(reread=False)
    with staging.staged_copy(engine.folder, manifest.files, output, carried) as staged:
        manifest.write(staged)
    return Engine.open(output)


def is_engine(path: str | Path) -> bool:
    folder = expand_path(path)
    return os.path.isfile(folder / MANIFEST) and not os.path.isfile(folder / "config.json")


def open_engine(folder: Path, *, check_plans: bool = True) -> tuple[Recipe, Engine]:
    """An engine, and the recipe to lay a caller's options over. A folder can't vouch for its own code."""
    engine = Engine.open(folder, check_plans=check_plans)
    return engine.recipe.model_copy(update={"trust_remote_code": False}), engine


def last_built() -> tuple[Recipe, Engine | None]:
    """The engine last built in the working folder, or the default recipe if none ever was. Logs which."""
    if found := last_build.recall():
        logger.info("Using the engine last built in this folder: %s", found[1].folder)
        cache.mark_used(found[1].folder)
        return found
    logger.info("Using %s, since no engine has been built in this folder", DEFAULT_RECIPE)
    return load_recipe(DEFAULT_RECIPE), None


@dataclass(frozen=True)
class _Source:
    """A model's files, and all that shapes the checkpoint made of them."""

    folder: Path
    final: bool
    """The folder is the checkpoint already."""
    key: Any

    @classmethod
    def of(cls, recipe: Recipe) -> "_Source":
        if is_engine(recipe.model):
            raise InputError(
                f"{recipe.model} is an engine; its model is in {Path(recipe.model) / CHECKPOINT}"
            )
        soundness.check_model(expand_path(recipe.model))
        gpu, wanted = machine.find_gpu(), recipe.quantization
        fp8 = wanted and "fp8" in (wanted.algo, wanted.kv_cache)
        if fp8 and gpu and int(gpu.target[2:]) < 89 and not recipe.build.targets:
            raise InputError(
                f"FP8 needs compute capability 8.9, which the {gpu} lacks; use a recipe such as bf16.yaml"
            )
        if (size := recipe.build.tensor_parallel_size) > 1:
            found = Checkpoint.open(hub.fetch_for(recipe, weights=False))
            check_divides(found.config, size, planned_storage(recipe, found))
        pretrained = recipe.weights == "pretrained"
        folder = hub.fetch_for(recipe, weights=pretrained)
        final = quant.used_as_it_is(recipe, folder)
        if final or not pretrained:
            loss_limit.require_checkable(recipe, folder)
        return cls(folder, final, [__version__, quant.checkpoint_key(recipe, folder)])


def find_source(recipe: Recipe) -> tuple[Path, bool]:
    """The model's folder, checked as for a build, and whether it is the checkpoint already."""
    source = _Source.of(recipe)
    return source.folder, source.final


def _engine(recipe: Recipe, *, needs_plans: bool = True) -> Engine:
    """Without `needs_plans`, an engine that has them serves if it is in the cache, but none are compiled."""
    builder.check_targets(recipe)
    source = _Source.of(recipe)
    config = Checkpoint.open(source.folder).config
    limits = Limits.resolve(config, recipe.build, recipe.runtime)  # Refuses them before any work is done.
    check_speculation(config, recipe.runtime, limits.max_seq_len)
    longest = Limits.resolve(config, recipe.build).max_seq_len
    resolved = load_recipe(recipe, values={"build.max_seq_len": longest})
    commit = hub.commit_of(source.folder)
    pin = [commit] if commit and recipe.revision else []  # Another commit may have the very same files.

    def folder_for(with_plans: bool) -> Path:
        key = builder.build_key(resolved, with_plans=with_plans)
        return cache.folder_for("engine", recipe.model, [source.key, key, *pin])

    def cached(with_plans: bool) -> Engine | None:
        if not (engine := soundness.sound_engine(folder_for(with_plans))):
            return None
        # `build --engine` may have rebuilt it in place, to another recipe.
        found, wanted = (builder.build_key(it, with_plans=with_plans) for it in (engine.recipe, resolved))
        return engine if found == wanted else None

    if not (engine := cached(True) or (None if needs_plans else cached(False))):
        with cache.writing(folder := folder_for(needs_plans)):
            if not (engine := cached(needs_plans)):
                _warn_if_replacing(folder)
                checkpoint = _checkpoint(recipe, source)
                pinned = recipe.model_copy(update={"revision": commit})
                return builder.build_engine(pinned, checkpoint, folder, with_plans=needs_plans)
    logger.info("Cache hit: the engine is up to date")
    cache.mark_used(engine.folder)
    loss_limit.review(recipe, engine.checkpoint.folder, cached=True)
    return engine


def _checkpoint(recipe: Recipe, source: _Source) -> Path:
    if source.final:
        logger.info("Nothing to quantize: %s is used as it is", recipe.model)
        loss_limit.review(recipe, source.folder, cached=False)
        return source.folder
    folder = cache.folder_for("checkpoint", recipe.model, source.key)
    if not (cached := soundness.is_sound_checkpoint(folder)):  # A hit needs no lock, so no writable cache.
        with cache.writing(folder):
            if not (cached := soundness.is_sound_checkpoint(folder)):
                _warn_if_replacing(folder)
                quant.quantize(recipe, folder, source.folder)
    if cached:
        logger.info("Cache hit: the checkpoint is up to date")
        cache.mark_used(folder)
    loss_limit.review(recipe, folder, cached=cached)
    return folder


def _warn_if_replacing(entry: Path) -> None:
    if entry.exists():
        logger.warning("%s has been damaged or changed since it was cached, so it is made again", entry)


def _check_against(engine: Engine, recipe: Recipe) -> None:
    built = engine.manifest.recipe
    for key in ("model", "weights", "quantization"):
        if getattr(recipe, key) != getattr(built, key):
            raise InputError(f"an engine's `{key}` is fixed when it is built; build another from a recipe")
    if recipe.revision not in (None, built.revision):
        raise InputError(
            f"{engine.folder} was built from {built.revision or 'no known commit'}, not from revision "
            f"{recipe.revision}; leave `revision` out, or build another from a recipe"
        )
    if (
        built.trust_remote_code
        and not recipe.trust_remote_code
        and any(engine.checkpoint.folder.glob("*.py"))
    ):
        raise InputError(
            f"{engine.folder} holds Python code that came with its model; if you trust it, "
            "set trust_remote_code=true"
        )
