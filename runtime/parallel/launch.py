"""Where an engine's ranks come from, and whether this machine can have them. Imports nothing heavy."""

from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError
from llmctl.runtime.host import machine
from llmctl.runtime.parallel import torchrun
from llmctl.runtime.parallel.leader import Leader

if TYPE_CHECKING:
    from llmctl.runtime.parallel.jobs import Loader


def meet(size: int, load: "Loader") -> Leader | None:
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
    return torchrun.join(world, load) if world else None
