"""Counts of the steps that an executor has launched."""

from dataclasses import dataclass

from llmctl.runtime.scheduler.step import Step


@dataclass
class Stats:
    """Cumulative since the executor started."""

    steps: int = 0
    tokens: int = 0
    """All that went through the model, drafts and recomputed tokens included."""
    sampled_rows: int = 0
    """Those of them whose logits were computed."""

    def count_step(self, step: Step) -> None:
        self.steps += 1
        self.tokens += step.num_rows
        self.sampled_rows += step.num_logits
