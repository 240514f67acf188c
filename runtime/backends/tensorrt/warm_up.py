"""Running each plan alone at each of its sizes: to compile its kernels, and to hold it to its references."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch

from llmctl.runtime.artifact.program import (
    EMBEDDING,
    SAMPLE_ROWS,
    TOKEN_IDS,
    Port,
    Program,
    RunPlan,
    max_sampled_rows,
    outputs_of,
)
from llmctl.runtime.backends.tensorrt.checks import Checks, row_errors
from llmctl.runtime.backends.tensorrt.padding import empty, sizes_up_to, with_bounds
from llmctl.runtime.backends.tensorrt.plans import Plans, Run
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.host.progress import ShowProgress

ROWS_AT_ONCE = 256
"""Of an output that is being compared. Logits are wide, and the comparison is in float32."""


class Distance(NamedTuple):
    """Of one output of one plan from its reference."""

    plan: str
    rows: int
    error: float
    tolerance: float

    @property
    def share_of_tolerance(self) -> float:
        return self.error / self.tolerance

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        found = f"is {self.error:.1%} from its reference, where up to {self.tolerance:.1%} is rounding"
        return f"{self.plan} at {self.rows:,} rows {found if self.error < torch.inf else 'gives NaN'}"


@dataclass(frozen=True)
class WarmUp:
    program: Program
    plans: Plans
    embedding: torch.Tensor
    limits: Limits

    def run(self, checks: Checks | None, progress: ShowProgress) -> Distance | None:
        """Returns the worst distance if there are `checks`. Compiled kernels are kept for later starts."""
        runs = self._runs(every_size=checks is not None)
        unlike = [] if self.plans.has_kernels else self._unlike(runs)
        distances: list[Distance] = []
        total = len(unlike) + len(runs)
        with progress("Compiling kernels for this GPU", total) as advance, self.plans.stream():
            self.plans.compile(
                (self._run_of(step, rows, self._blank(rows)) for step, rows in unlike), advance
            )
            for step, rows in runs:
                if checks:
                    distances += self._check(step, rows, checks)
                else:
                    self.plans.run(*self._run_of(step, rows, self._blank(rows)))
                advance(1)
        self.plans.save_kernels()
        return max(distances, key=lambda each: each.share_of_tolerance, default=None)

    def _runs(self, *, every_size: bool) -> list[tuple[RunPlan, int]]:
        """A plan with no GEMM has one set of kernels, so only a check needs it at several sizes."""
        runs = []
        for step, sampled, bound in with_bounds(self.program):
            if isinstance(step, RunPlan) and SAMPLE_ROWS not in step.inputs:
                sizes = sizes_up_to(
                    max_sampled_rows(self.limits) if sampled else self.limits.max_num_tokens, bound
                )
                if not step.has_gemm:
                    sizes = sorted({min(3, sizes[-1]), sizes[-1]}) if every_size else [1]
                runs += [(step, rows) for rows in sizes]
        return runs

    def _unlike(self, runs: list[tuple[RunPlan, int]]) -> list[tuple[RunPlan, int]]:
        """One of each set of runs that share their kernels, as far as their values' shapes tell."""

        def kind(step: RunPlan, rows: int) -> tuple[object, ...]:
            ports = [self._ports[name] for name in step.inputs if name in self._ports] + step.outputs
            return rows, *((port.width, port.dtype) for port in ports)

        return list({kind(*run): run for run in runs if run[0].has_gemm}.values())

    @cached_property
    def _ports(self) -> dict[str, Port]:
        return {port.name: port for step in self.program.steps for port in outputs_of(step)}

    def _blank(self, rows: int) -> Callable[[str], torch.Tensor]:
        ids = torch.zeros(rows, dtype=torch.int32, device=self.embedding.device)
        return lambda name: ids if name == TOKEN_IDS else empty(self._ports[name], rows, ids.device)

    def _run_of(self, step: RunPlan, rows: int, take: Callable[[str], torch.Tensor]) -> Run:
        inputs = {name: self.embedding if name == EMBEDDING else take(name) for name in step.inputs}
        outputs = {port.name: empty(port, rows, self.embedding.device) for port in step.outputs}
        for output in outputs.values():
            output.view(torch.uint8).fill_(0xFF)  # NaN in every type, so that an unwritten row shows.
        return Run(step.plan, inputs, outputs)

    def _check(self, step: RunPlan, rows: int, checks: Checks) -> list[Distance]:
        """Every size sees all reference rows: a small one in turns, and a large one repeated."""
        count, errors = checks.num_rows, {port.name: list[torch.Tensor]() for port in step.outputs}
        order = torch.arange(cdiv(count, rows) * rows, device=self.embedding.device) % count
        for picked in order.split(rows):
            run = self._run_of(step, rows, partial(checks.rows, picked=picked))
            self.plans.run(*run)
            for name, found in run.outputs.items():
                parts = zip(found.split(ROWS_AT_ONCE), picked.split(ROWS_AT_ONCE), strict=True)
                errors[name] += [row_errors(part, checks.rows(name, some)) for part, some in parts]
        # Any `count` neighbours are the reference rows once each, so a fault in a single tile shows too.
        worst = {
            name: torch.cat(parts).unfold(0, count, 1).mean(1).nan_to_num(torch.inf, torch.inf).max().item()
            for name, parts in errors.items()
        }
        return [Distance(step.plan, rows, error, checks.tolerances[name]) for name, error in worst.items()]
