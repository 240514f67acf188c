"""Filling an engine folder's plans/ from its checkpoint."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from llmctl.builder.checked_segments import CheckedSegments, twin_ops
from llmctl.builder.compiler import USUAL_TOKENS, Compiler, Range
from llmctl.builder.dense import TOKENS
from llmctl.builder.graph import Graph
from llmctl.builder.plugin_choice import PluginChoice
from llmctl.builder.reference import make_probes
from llmctl.builder.whole import SAMPLES, WholeOps
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.manifest import CHECKPOINT, CHECKS, KERNELS, PLANS, PROBES, PlanSpec
from llmctl.runtime.artifact.program import GRAPH_VERSION, Program, RunPlan, Step, max_rows, max_sampled_rows
from llmctl.runtime.backends.tensorrt.checks import Checks
from llmctl.runtime.backends.tensorrt.library import PlanError, load_library
from llmctl.runtime.backends.tensorrt.plans import Plans
from llmctl.runtime.backends.tensorrt.warm_up import WarmUp
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host import machine
from llmctl.runtime.host.machine import RTX
from llmctl.runtime.host.progress import ShowProgress, progress
from llmctl.runtime.models.decoder import Layer, Model
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.user import with_plugins

CPU, GPU = torch.device("cpu"), torch.device("cuda")
MOST_ELEMENTS = 2**31 - 1
"""Of any tensor of a plan."""


class PlanWriter:
    def __init__(self, engine: Path, recipe: Recipe, spec: PlanSpec, show: ShowProgress = progress) -> None:
        self._engine, self._recipe, self._spec, self._progress = engine, recipe, spec, show
        self._checkpoint = with_plugins(Checkpoint.open(engine / CHECKPOINT), recipe.build.plugins)
        self._dtype = getattr(torch, spec.dtype)
        self._limits = limits = Limits.resolve(self._checkpoint.config, recipe.build)
        self._tokens, self._samples = (
            Range(1, min(USUAL_TOKENS, limits.max_num_tokens), most(limits))
            for most in (max_rows, max_sampled_rows)
        )
        self._compiler = Compiler(spec.library, spec.targets)

    def write(self) -> list[str]:
        """Returns warnings."""
        parts = self._checkpoint.split(self._recipe.build.tensor_parallel_size)
        if (logits := self._samples.most * self._checkpoint.config.vocab_size // len(parts)) > MOST_ELEMENTS:
            raise InputError(
                f"a step could have {logits:,} logits, and a plan's tensor at most {MOST_ELEMENTS:,}; "
                "lower build.max_batch_size, or set backend: torch"
            )
        (self._engine / PLANS).mkdir()
        with self._progress("Compiling layers", len(parts) * self._checkpoint.config.num_layers) as advance:
            for part in parts:
                self._write_program(part, advance)
        if self._spec.library != RTX:
            probes = make_probes(self._checkpoint, self._dtype, self._limits, self._recipe.trust_remote_code)
            probes.write(self._engine / PROBES)
        elif (gpu := machine.find_gpu()) and gpu.target in self._spec.targets and torch.cuda.is_available():
            try:
                for part in parts:
                    self._keep_kernels(part)
            except (PlanError, torch.OutOfMemoryError) as error:
                return [f"the engine holds no kernels for {gpu}, so its first start compiles them: {error}"]
        return []

    def _write_program(self, part: Checkpoint, advance: Callable[[int], None]) -> None:
        reader = WeightReader(part, self._dtype, CPU, mapped=True)

        def counted(model: Model) -> Iterator[Layer]:
            for layer in model.layers:
                yield layer
                advance(1)

        model = reader.model()
        model = replace(model, layers=counted(model))
        steps = self._segments(part, reader, model) if self._spec.library == RTX else self._whole(part, model)
        for step in steps:
            if isinstance(step, RunPlan):
                step.plan = part.plan_prefix + step.plan
        Program(
            max_rows=self._tokens.most,
            max_sampled_rows=self._samples.most,
            steps=steps,
            takes_adapters=self._recipe.build.enable_lora,
            graph_version=GRAPH_VERSION,
        ).write(self._engine, part.plan_prefix)

    def _segments(self, part: Checkpoint, reader: WeightReader, model: Model) -> list[Step]:
        """TensorRT compiles one segment on one core, while this thread computes the next one's references."""
        compiling: list[Future[None]] = []

        def emit(graph: Graph) -> None:
            if compiling:
                compiling.pop().result()
            rows = self._samples if ops.is_sampled else self._tokens
            compiling.append(pool.submit(self._compile, part, graph, {TOKENS: rows}))

        build = self._recipe.build
        with (
            twin_ops(part, reader, self._dtype, self._recipe.trust_remote_code) as twin,
            ThreadPoolExecutor(1) as pool,
        ):
            ops = CheckedSegments(twin, emit, PluginChoice(build.plugin_config, self._spec.targets))
            steps = ops.record(model, part.config if build.enable_lora else None)
            compiling.pop().result()
        ops.checks.write(self._path(part, CHECKS))
        return steps

    def _whole(self, part: Checkpoint, model: Model) -> list[Step]:
        ops = WholeOps(self._dtype)
        step = ops.record(model, part.config if self._recipe.build.enable_lora else None)
        self._compile(part, ops.graph, {TOKENS: self._tokens, SAMPLES: self._samples})
        return [step]

    def _compile(self, part: Checkpoint, graph: Graph, profile: dict[str, Range]) -> None:
        self._compiler.compile(graph, [profile], self._path(part, f"{graph.name}.plan"))

    def _keep_kernels(self, part: Checkpoint) -> None:
        """Only those that gave the right results."""
        kernels, program = self._path(part, KERNELS), Program.read(self._engine, part.plan_prefix)
        plans = Plans.of(load_library(RTX), self._engine / PLANS, program, GPU, cache_file=kernels)
        warm_up = WarmUp(program, plans, WeightReader(part, self._dtype, GPU).embedding(), self._limits)
        worst = warm_up.run(Checks.read(self._path(part, CHECKS), GPU), self._progress)
        if worst and not worst.passes:
            kernels.unlink(missing_ok=True)
            raise PlanError(str(worst))

    def _path(self, part: Checkpoint, name: str) -> Path:
        return self._engine / PLANS / f"{part.plan_prefix}{name}"
