"""Counts of the work done, from which `bench` derives ceilings and hit rates."""

from dataclasses import dataclass

from llmctl.runtime.scheduler.request import RequestOutput
from llmctl.runtime.scheduler.step import Step


@dataclass
class Stats:
    """Cumulative. Attention is counted for one layer, as if it had no window."""

    steps: int = 0
    tokens: int = 0
    sampled_rows: int = 0
    attended_pairs: int = 0
    cache_tokens_read: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0

    def count_step(self, step: Step) -> None:
        ends = step.starts + step.counts
        self.steps += 1
        self.tokens += len(step.token_ids) + step.num_drafted
        self.sampled_rows += step.num_logits
        self.attended_pairs += int(step.counts @ (step.starts + ends + 1)) // 2
        self.cache_tokens_read += int(ends.sum())

    def count_prompt(self, request: RequestOutput) -> None:
        self.prompt_tokens += len(request.prompt_token_ids)
        self.cached_prompt_tokens += request.cached_tokens
