"""The order in which an engine's plans and plugins run, and the values that pass between them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llmctl.runtime.artifact.manifest import PLANS
from llmctl.runtime.checkpoint.limits import Limits

GRAPH_VERSION = 4
"""Raised when the same checkpoint would give other plans, so that cached engines are built again."""
PROGRAM = "program.json"
TOKEN_IDS = "token_ids"
SAMPLE_ROWS = "sample_rows"
EMBEDDING = "embedding"
"""The table is an input of the plans that read it, so that a tied head needs no second copy."""
LOGITS = "logits"


def max_rows(limits: Limits) -> int:
    """The most rows of any value. A scored prompt's last row is taken twice: to draw and to score."""
    return limits.max_num_tokens + limits.max_batch_size


def max_sampled_rows(limits: Limits) -> int:
    """The most rows that get logits."""
    return limits.max_scored_rows + limits.max_batch_size


class Port(BaseModel):
    """A `[rows, width]` value that one step makes and a later one takes."""

    name: str
    width: int
    dtype: str
    """As torch names it."""


class RunPlan(BaseModel):
    kind: Literal["plan"] = "plan"
    plan: str = Field(pattern=r"^[\w-]+\.plan$")
    inputs: list[str]
    outputs: list[Port]
    has_gemm: bool = True
    """Only such a plan needs kernels for each number of rows, and so padding."""
    plugins: list[str] = []
    """Those inside the single plan of full TensorRT."""


class RunPlugin(BaseModel):
    kind: Literal["plugin"] = "plugin"
    plugin: str
    fields: dict[str, int | float]
    input: str
    others: list[str] = []
    output: Port


class RunGemm(BaseModel):
    """A GEMM in our kernels, on weights that the back end reads from the checkpoint."""

    kind: Literal["gemm"] = "gemm"
    weights: str
    """The `Linear`'s name."""
    gated: bool = False
    scale: float | None = None
    """Of a gated GEMM's output, if that is FP8."""
    input: str
    output: Port


class SelectRows(BaseModel):
    """Keeps the rows that sample. Doing so between plans leaves each plan one dimension that varies."""

    kind: Literal["select"] = "select"
    input: str
    output: Port


Step = Annotated[RunPlan | RunPlugin | RunGemm | SelectRows, Field(discriminator="kind")]


def inputs_of(step: Step) -> list[str]:
    if isinstance(step, RunPlan):
        return step.inputs
    return [step.input, *step.others] if isinstance(step, RunPlugin) else [step.input]


def outputs_of(step: Step) -> list[Port]:
    return step.outputs if isinstance(step, RunPlan) else [step.output]


class Program(BaseModel):
    max_rows: int
    max_sampled_rows: int | None = None
    """The bound from the first `SelectRows` on. Default: `max_rows`."""
    steps: list[Step]
    """The last one gives the logits."""
    takes_adapters: bool = False
    graph_version: int = 2
    """Programs that don't state theirs are from before version 3."""

    @property
    def plans(self) -> list[RunPlan]:
        return [step for step in self.steps if isinstance(step, RunPlan)]

    @classmethod
    def read(cls, engine: Path, prefix: str = "") -> "Program":
        """`prefix` is a rank's `Checkpoint.plan_prefix`."""
        return cls.model_validate_json((engine / PLANS / f"{prefix}{PROGRAM}").read_bytes())

    def write(self, engine: Path, prefix: str = "") -> None:
        (engine / PLANS / f"{prefix}{PROGRAM}").write_text(self.model_dump_json(indent=1), encoding="utf-8")
