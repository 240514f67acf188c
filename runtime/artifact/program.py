"""The order in which an engine's plans and plugins run, and the values that pass between them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llmctl.runtime.artifact.manifest import PLANS
from llmctl.runtime.checkpoint.limits import Limits

GRAPH_VERSION = 3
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


class RunPlugin(BaseModel):
    kind: Literal["plugin"] = "plugin"
    plugin: str
    fields: dict[str, int | float]
    input: str
    others: list[str] = []
    output: Port


class SelectRows(BaseModel):
    """Keeps the rows that sample. Doing so between plans leaves each plan one dimension that varies."""

    kind: Literal["select"] = "select"
    input: str
    output: Port


Step = Annotated[RunPlan | RunPlugin | SelectRows, Field(discriminator="kind")]


class Program(BaseModel):
    max_rows: int
    steps: list[Step]
    takes_adapters: bool = False
    graph_version: int = 2
    """Programs that don't state theirs are from before version 3."""

    @classmethod
    def read(cls, engine: Path, prefix: str = "") -> "Program":
        """`prefix` is a rank's `Checkpoint.plan_prefix`."""
        return cls.model_validate_json((engine / PLANS / f"{prefix}{PROGRAM}").read_bytes())

    def write(self, engine: Path, prefix: str = "") -> None:
        (engine / PLANS / f"{prefix}{PROGRAM}").write_text(self.model_dump_json(indent=1), encoding="utf-8")
