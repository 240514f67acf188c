"""The child process that compiles an engine's plans. `child.py` starts it."""

import faulthandler
import json
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from llmctl.builder.compiler import USUAL_TOKENS, Compiler, Range
from llmctl.builder.dense import TOKENS
from llmctl.builder.graph import Graph
from llmctl.builder.reference import make_probes
from llmctl.builder.segments import SegmentOps
from llmctl.builder.whole import SAMPLES, WholeOps
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import CHECKPOINT, PLANS, PROBES, PlanSpec
from llmctl.runtime.artifact.program import GRAPH_VERSION, Program, RunPlan, Step, max_rows
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host.machine import RTX
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.user import with_plugins


def write_plans(folder: Path, recipe: Recipe, spec: PlanSpec, advance: Callable[[], None]) -> None:
    """Fill the engine folder's plans/ from its checkpoint."""
    checkpoint = with_plugins(Checkpoint.open(folder / CHECKPOINT), recipe.build.plugins)
    dtype, limits = getattr(torch, spec.dtype), Limits.resolve(checkpoint.config, recipe.build)
    rows = Range(1, min(USUAL_TOKENS, limits.max_num_tokens), max_rows(limits))
    compiler = Compiler(spec.library, spec.targets)
    (folder / PLANS).mkdir()

    def record(part: Checkpoint) -> list[Step]:
        def compile_graph(graph: Graph) -> None:
            path = folder / PLANS / f"{part.plan_prefix}{graph.name}.plan"
            compiler.compile(graph, [{TOKENS: rows, SAMPLES: rows}], path)
            advance()

        model = WeightReader(part, dtype, torch.device("cpu"), mapped=True).model()
        adapted = part.config if recipe.build.enable_lora else None
        if spec.library == RTX:
            return SegmentOps(dtype, compile_graph).record(model, adapted)
        ops = WholeOps(dtype)
        step = ops.record(model, adapted)
        compile_graph(ops.graph)
        return [step]

    with ThreadPoolExecutor(1) as pool:  # TensorRT compiles on one core, and lets Python run meanwhile.
        probes = pool.submit(make_probes, checkpoint, dtype, limits, recipe.trust_remote_code)
        for part in checkpoint.split(recipe.build.tensor_parallel_size):
            steps = record(part)
            for step in steps:
                if isinstance(step, RunPlan):
                    step.plan = part.plan_prefix + step.plan
            program = Program(
                max_rows=rows.most,
                steps=steps,
                takes_adapters=recipe.build.enable_lora,
                graph_version=GRAPH_VERSION,
            )
            program.write(folder, part.plan_prefix)
    probes.result().write(folder / PROBES)
    advance()


def main() -> int:
    """Read a job from stdin, and report on stdout, a JSON object a line. All else goes to stderr."""
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    faulthandler.enable()
    torch.set_num_threads(1)  # Its threads spin at each small operation, which stalls a busy machine.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("llmctl").setLevel(logging.DEBUG)

    def report(**values: Any) -> None:
        reports.write(json.dumps(values) + "\n")  # Raises once the parent is gone, which ends this process.

    job = json.load(sys.stdin)
    recipe, spec = Recipe.from_dict(job["recipe"]), PlanSpec.model_validate(job["plans"])
    try:
        write_plans(Path(job["folder"]), recipe, spec, lambda: report(done=1))
    except (LlmctlError, OSError) as error:
        report(error=str(error), bad_input=isinstance(error, InputError))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
