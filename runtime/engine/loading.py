"""One rank's part of starting an engine: agreeing on a back end, and loading its share of the model."""

import logging

from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.backends.device import default_device
from llmctl.runtime.engine.tensorrt_start import tensorrt_factory
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.executor.start import start_runner
from llmctl.runtime.host import machine
from llmctl.runtime.host.team import Team
from llmctl.runtime.plugins.user import with_plugins
from llmctl.runtime.scheduler.memory_plan import MemoryPlan

logger = logging.getLogger(__name__)


def load_runner(engine: EngineFolder, recipe: Recipe, team: Team) -> tuple[Runner, MemoryPlan]:
    """Every rank of the team calls this. If one of them can't run its plans, all use the torch back end."""
    checkpoint = with_plugins(engine.checkpoint, engine.manifest.recipe.build.plugins)
    checkpoint = checkpoint.split(team.size)[team.rank]
    device, plans = default_device(), engine.manifest.plans
    gpu = machine.find_gpu() if device.type == "cuda" else None
    choices = team.gather(engine.choose_backend(recipe, gpu))
    choice = next((choice for choice in choices if choice.backend == "torch"), choices[0])
    logger.info("Back end: %s, because %s", choice.backend, choice.reason)
    if choice.backend == "torch" or plans is None or gpu is None:
        return start_runner(checkpoint, recipe, None, device, team)
    factory = tensorrt_factory(engine, plans, gpu, may_fall_back=recipe.backend == "auto", team=team)
    recipe = recipe.model_copy(update={"dtype": plans.dtype})
    return start_runner(checkpoint, recipe, factory, device, team)
