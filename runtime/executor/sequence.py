"""One continuation's progress."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmctl.runtime.request import CompletionOutput, RequestOutput, SamplingParams

if TYPE_CHECKING:
    from llmctl.runtime.text.detokenizer import Detokenizer


@dataclass(slots=True, eq=False)
class Sequence:
    request: RequestOutput
    output: CompletionOutput
    params: SamplingParams
    tokens: "array[int]"
    """The prompt, then each output token that has reached the host."""
    max_len: int
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    detokenizer: "Detokenizer | None" = None

    num_computed: int = 0
    """Tokens whose keys and values are cached, once the steps launched so far have run."""
    pending: int = -1
    """The row of the step in flight that is drawing this sequence's next token, or -1."""
    seat: int = -1
    """Its row in the block tables, while it runs."""
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """The prefix keys of its first full blocks."""

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits for every prompt token. A request's first sequence does that for all."""
        return self.params.prompt_logprobs and self.output.index == 0

    def append(self, token: int, logprob: float, now: float) -> str | None:
        """Record an output token, and return the finish reason if it is the last."""
        output = self.output
        self.tokens.append(token)
        output.token_ids.append(token)
        output.token_times.append(now)
        if output.logprobs is not None:
            output.logprobs.append(logprob)
        if token in self.stop_ids:
            return "stop"
        if self.detokenizer:
            stopped = self.detokenizer.push(token)
            output.text = self.detokenizer.text
            if stopped:
                return "stop"
        return "length" if len(self.tokens) >= self.max_len else None

    def finish(self, reason: str) -> None:
        if self.detokenizer:
            self.detokenizer.finish()
            self.output.text = self.detokenizer.text
        self.output.finish_reason = reason
