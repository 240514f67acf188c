"""Where an engine's ranks come from, and whether this machine can have them. Imports nothing heavy."""

from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.shard import check_divides
from llmctl.runtime.host import machine
from llmctl.runtime.parallel import torchrun
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.spawn import spawn

if TYPE_CHECKING:
    from llmctl.runtime.engine import Engine
    from llmctl.runtime.executor.executor import Executor
    from llmctl.runtime.parallel.jobs import EngineFinder


def meet(size: int, find_engine: "EngineFinder") -> Leader | None:
    """Refuse more ranks than GPUs. Under torchrun, join the other ranks: only rank 0 returns from that."""
    world, gpus = torchrun.World.find(), machine.gpu_count()
    if world:
        world.require_size(size)
    here = world.local_size if world else size
    if 0 < gpus < here:
        raise InputError(
            f"build.tensor_parallel_size is {size}, which needs {here} GPUs on this machine, and it has "
            f"{gpus}; lower it, or spread the ranks over more machines with torchrun"
        )
    return torchrun.join(world, find_engine) if world else None


def start_ranks(engine: "Engine", recipe: Recipe, leader: Leader | None) -> "Executor":
    size = recipe.build.tensor_parallel_size
    check_divides(engine.checkpoint.config, size)
    leader = leader or meet(size, lambda recipe: engine)
    ranks = leader or spawn(size)

    from llmctl.runtime.parallel.jobs import lead

    return lead(engine, recipe, ranks, owned=leader is None)
