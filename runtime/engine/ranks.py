"""How the other ranks come to load the engine that rank 0 runs. Imports nothing heavy."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.artifact.manifest import CHECKPOINT
from llmctl.runtime.host import store
from llmctl.runtime.host.team import Team
from llmctl.runtime.parallel.launch import meet
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.messages import Job

if TYPE_CHECKING:
    from llmctl.runtime.executor.runner import Runner

EngineFinder = Callable[[Recipe], EngineFolder]
"""Gives a rank the engine for a recipe, on a machine that lacks rank 0's folder."""


def meet_ranks(size: int, find_engine: EngineFinder) -> Leader | None:
    """Refuse more ranks than GPUs. Under torchrun, join the other ranks: only rank 0 returns from that."""
    return meet(size, functools.partial(load_job, find_engine=find_engine))


def job_for(engine: EngineFolder, recipe: Recipe) -> Job:
    return Job(os.fsencode(engine.folder), _digest(engine), recipe.to_dict())


def load_job(job: Job, team: Team, find_engine: EngineFinder | None = None) -> "Runner":
    """Load this rank's share of the engine that rank 0 has named."""
    from llmctl.runtime.engine.loading import load_runner

    return load_runner(engine_of(job, find_engine), Recipe.from_dict(job.recipe), team)[0]


def engine_of(job: Job, find_engine: EngineFinder | None) -> EngineFolder:
    """Rank 0's folder if this rank can see it, else its own, provided that the checkpoints are the same."""
    folder = Path(os.fsdecode(job.folder))
    if find_engine is None:
        engine = EngineFolder.open(folder)
    else:
        with contextlib.suppress(InputError):
            if _digest(engine := EngineFolder.open(folder)) == job.checkpoint_digest:
                return engine
        engine = find_engine(Recipe.from_dict(job.recipe))
    if _digest(engine) != job.checkpoint_digest:
        raise InputError(
            f"the checkpoint in {engine.folder} is not the one that rank 0 runs; "
            f"copy rank 0's {folder} to every machine, and name it with --engine"
        )
    return engine


def _digest(engine: EngineFolder) -> str:
    """Of what the ranks compute with. A calibration's record differs between equal checkpoints."""
    files = engine.manifest.files
    names = [name for name in files if name.startswith(CHECKPOINT) and not name.endswith("calibration.json")]
    return store.value_digest({name: files[name].sha256 for name in names})
