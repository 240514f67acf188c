"""Loading an engine's plans, which are not trusted until they have given the right results here."""

import gc
import logging
import os
from functools import partial

from llmctl.recipes.errors import LlmctlError
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.artifact.manifest import CHECKS, KERNELS, PLANS, PROBES, PlanSpec
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.base import Backend, BackendFactory
from llmctl.runtime.backends.sharded import with_whole_vocabulary
from llmctl.runtime.backends.tensorrt.backend import TensorRTBackend
from llmctl.runtime.backends.tensorrt.checks import Checks
from llmctl.runtime.backends.tensorrt.library import PlanError, load_library
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.warm_up import WarmUp
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine.outdated import outdated
from llmctl.runtime.executor.probes import Probes, probe_setup
from llmctl.runtime.host import store
from llmctl.runtime.host.machine import RTX, Gpu
from llmctl.runtime.host.progress import progress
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
    limits = setup.limits  # Higher ones bring sizes that have kernels of their own.
    passed = local / f"passed-{limits.max_num_tokens}-{limits.max_batch_size}"
    trusted = all(team.gather(os.path.exists(passed)))  # The check needs every rank.
    engine.verify(PLANS, reread=False)
    program = Program.read(engine.folder, setup.checkpoint.plan_prefix)
    if fault := next(filter(None, team.gather(outdated(program, setup))), ""):
        fault = f"an earlier release built these plans, and {fault}; `{engine.rebuild_command}` corrects them"
        if may_fall_back:
            raise PlanError(fault)
        logger.warning("%s", fault)
    prefix, problem, verdict = setup.checkpoint.plan_prefix, "", ""
    folder, kernels = engine.folder / PLANS, f"{prefix}{KERNELS}"
    has_checks = f"{PLANS}/{prefix}{CHECKS}" in files
    try:
        library = load_library(spec.library)
        plans = Plans.of(
            library, folder, program, setup.device, cache_file=local / kernels, built_kernels=folder / kernels
        )
        backend = TensorRTBackend(setup, program, plans, pad=spec.library == RTX)
        checks = (
            Checks.read(folder / f"{prefix}{CHECKS}", setup.device) if has_checks and not trusted else None
        )
        warm_up = WarmUp(program, plans, backend.embedding, setup.limits)
        if worst := warm_up.run(checks, partial(progress, show=not plans.has_kernels and team.rank == 0)):
            verdict = f"the farthest, {worst}"
            problem = "" if worst.passes else _wrong(engine, spec, gpu, str(worst))
    except PlanError as failure:
        problem = str(failure)
    if problem := next(filter(None, team.gather(problem)), ""):
        raise PlanError(problem)
    if not trusted:
        verdict = verdict or _probe(engine, spec, gpu, backend, setup, team)
        logger.info("First run of these plans on %s: %s", gpu, verdict)
        store.remember(passed, verdict)
    return backend


def _probe(engine: EngineFolder, spec: PlanSpec, gpu: Gpu, backend: Backend, setup: Setup, team: Team) -> str:
    """The check of an engine that has only reference logits."""
    limits = Limits.resolve(engine.checkpoint.config, engine.manifest.recipe.build)
    probes, setup = (
        Probes.read(engine.folder / PROBES),
        probe_setup(setup.checkpoint, setup.device, setup.dtype, limits),
    )
    try:
        error = probes.error_of(with_whole_vocabulary(backend, setup), setup)
    except PlanError as failure:
        if team.size == 1:
            raise
        # The others are inside a collective, from which they can't follow to another back end.
        raise LlmctlError(f"{failure}; use `--backend torch`") from failure
    error = team.gather(error)[0]
    verdict = f"{error:.1%} from the reference logits, where up to {probes.tolerance:.1%} is rounding"
    if not error <= probes.tolerance:
        raise PlanError(_wrong(engine, spec, gpu, verdict))
    return verdict


def _wrong(engine: EngineFolder, spec: PlanSpec, gpu: Gpu, verdict: str) -> str:
    return (
        f"the plans of {engine.folder} give wrong results on {gpu} with {spec.library} {spec.version}: "
        f"{verdict}; run `{engine.rebuild_command}`, or use `--backend torch`"
    )
