"""Loading an engine's plans, and not trusting them until they have given the right logits on this machine."""

import gc
import logging
import os

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.artifact.manifest import PLANS, PROBES, PlanSpec
from llmctl.runtime.artifact.program import Program, RunPlan
from llmctl.runtime.backends.base import Backend, BackendFactory
from llmctl.runtime.backends.sharded import with_whole_vocabulary
from llmctl.runtime.backends.tensorrt.backend import TensorRTBackend
from llmctl.runtime.backends.tensorrt.library import PlanError, load_library
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine.outdated import outdated
from llmctl.runtime.executor.probes import Probes, probe_setup
from llmctl.runtime.host import store
from llmctl.runtime.host.machine import RTX, Gpu
from llmctl.runtime.host.team import ALONE, Team
from llmctl.runtime.models.setup import Setup

logger = logging.getLogger(__name__)


def tensorrt_factory(
    engine: EngineFolder, spec: PlanSpec, gpu: Gpu, *, may_fall_back: bool, team: Team = ALONE
) -> BackendFactory:
    """Either all of a team's ranks run their plans, or none does."""

    def make(setup: Setup) -> Backend:
        try:
            return _load(engine, spec, gpu, setup, team, may_fall_back)
        except PlanError as error:
            if not may_fall_back:
                raise
            logger.warning("NOT USING TENSORRT: %s. Running the torch back end instead", error)
        gc.collect()  # The plans must leave the GPU before the weights arrive.
        return TorchBackend(setup)

    return make


def _load(
    engine: EngineFolder, spec: PlanSpec, gpu: Gpu, setup: Setup, team: Team, may_fall_back: bool
) -> Backend:
    # What is learned about plans on a machine is kept outside the engine, which may be shared or read-only.
    files = {name: entry.sha256 for name, entry in engine.manifest.files.items() if name.startswith(PLANS)}
    local = store.home() / "tensorrt" / store.value_digest([files, gpu.name, gpu.cuda, spec.version])
    passed = local / "passed"
    trusted = all(team.gather(os.path.exists(passed)))  # The check needs every rank.
    engine.verify(PLANS, reread=False)
    program = Program.read(engine.folder, setup.checkpoint.plan_prefix)
    if fault := next(filter(None, team.gather(outdated(program, setup))), ""):
        fault = f"an earlier release built these plans, and {fault}; `{engine.rebuild_command}` corrects them"
        if may_fall_back:
            raise PlanError(fault)
        logger.warning("%s", fault)
    paths = [engine.folder / PLANS / step.plan for step in program.steps if isinstance(step, RunPlan)]
    kernels, problem = local / f"{setup.checkpoint.plan_prefix}kernels", ""
    try:
        plans = Plans(load_library(spec.library), paths, setup.device, cache_file=kernels)
    except PlanError as failure:
        problem = str(failure)
    if problem := next(filter(None, team.gather(problem)), ""):
        raise PlanError(problem)
    backend = TensorRTBackend(setup, program, plans, pad=spec.library == RTX)
    if spec.library == RTX and not os.path.exists(kernels):
        logger.info("TensorRT compiles its kernels for this GPU, which later starts reuse")
    backend.warm_up()
    if not trusted:
        limits = Limits.resolve(engine.checkpoint.config, engine.manifest.recipe.build)
        probes = Probes.read(engine.folder / PROBES)
        error = _probe(
            probes, backend, probe_setup(setup.checkpoint, setup.device, setup.dtype, limits), team
        )
        verdict = f"{error:.1%} from the reference logits, where up to {probes.tolerance:.1%} is rounding"
        if not error <= probes.tolerance:
            raise PlanError(
                f"the plans of {engine.folder} give wrong logits on {gpu} with {spec.library} "
                f"{spec.version}: {verdict}; run `{engine.rebuild_command}`, or use `--backend torch`"
            )
        logger.info("First run of these plans on %s: %s", gpu, verdict)
        store.remember(passed, verdict)
    return backend


def _probe(probes: Probes, backend: Backend, setup: Setup, team: Team) -> float:
    try:
        error = probes.error_of(with_whole_vocabulary(backend, setup), setup)
    except PlanError as failure:
        if team.size == 1:
            raise
        # The others are inside a collective, from which they can't follow to another back end.
        raise LlmctlError(f"{failure}; use `--backend torch`") from failure
    return team.gather(error)[0]
