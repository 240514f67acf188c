"""One continuation's progress."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING

from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput, SamplingParams

if TYPE_CHECKING:
    from llmctl.runtime.executor.beams import BeamSearch
    from llmctl.runtime.lora.adapter import Adapter
    from llmctl.runtime.scheduler.drafting import Drafter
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
    adapter: "Adapter | None" = None

    root: bytes | None = b""
    """What its prefix keys start from. Only sequences with the same root share blocks; None shares none."""
    leader: "Sequence | None" = None
    """The request's first sequence, whose prompt blocks this one waits for."""
    drafter: "Drafter | None" = None
    search: "BeamSearch | None" = None
    num_seats: int = 1
    """Its own, and those of the beams that it will fork into."""

    num_computed: int = 0
    """Tokens whose keys and values are cached, once the steps launched so far have run."""
    decoding: bool = False
    """Whether it is past its prompt, and past the tokens that a preemption made it compute again."""
    pending: int = -1
    """The row of the step in flight that is drawing this sequence's next token, or -1."""
    drawn_in: int = -1
    """The number of that step."""
    seat: int = -1
    """Its row in the block tables, while it runs."""
    blocks: list[list[int]] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)

    @property
    def num_cached(self) -> int:
        """The computed tokens whose ids the host knows."""
        return min(self.num_computed, len(self.tokens))

    @property
    def gap(self) -> int:
        """The known tokens that are still to be computed."""
        return len(self.tokens) - self.num_computed

    @property
    def max_stride(self) -> int:
        """The most tokens that one step can add to it."""
        return self.drafter.max_accepted + 1 if self.drafter else 1

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits for every prompt token. A request's first sequence does that for all."""
        scores = self.request.prompt_logprobs
        return scores is not None and not self.leader and len(scores) < len(self.request.prompt_token_ids) - 1

    @staticmethod
    def digest(parent: bytes, tokens: "array[int]") -> bytes:
        return blake2b(bytes([len(parent)]) + parent + tokens.tobytes(), digest_size=16).digest()

    def key(self, count: int, block_size: int) -> bytes:
        """The prefix key of its first `count` blocks."""
        keys = self.keys = self.keys or [self.root or b""]
        while len(keys) <= count:
            keys.append(
                self.digest(keys[-1], self.tokens[(len(keys) - 1) * block_size : len(keys) * block_size])
            )
        return keys[count]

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
