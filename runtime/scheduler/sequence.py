"""One continuation's progress through the executor."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING

from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.scheduler.adapter_pages import PagedAdapter
from llmctl.runtime.scheduler.drafting import Verdict
from llmctl.runtime.scheduler.logit_rules import LogitRules
from llmctl.runtime.scheduler.lookahead import Lookahead
from llmctl.runtime.scheduler.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from llmctl.runtime.text.bounded_strings import Grammar, Shortcut


@dataclass(slots=True, eq=False)
class Sequence:
    request_id: int
    index: int
    """Among its request's outputs."""
    sampling: Sampling
    tokens: "array[int]"
    """The prompt, then each output token that the host has read."""
    prompt_len: int
    max_len: int
    rules: LogitRules | None = None
    adapter: PagedAdapter | None = None
    root: bytes | None = b""
    """What its prefix keys start from. Only sequences with the same root share blocks; None shares none."""
    leader: "Sequence | None" = None
    """The request's first sequence, whose prompt blocks this one waits for."""
    lookahead: Lookahead | None = None
    max_draft_len: int = 0
    """Of the drafts that the device makes for it."""
    beam_group: int | None = None
    """The id of the search that it is a beam of."""
    num_slots: int = 1
    """Its own, and those of the beams that it will fork into."""
    grammar: "Grammar | None" = None
    """The start of its request's grammar, which it shares with others."""
    matcher: "LLMatcher | None" = None
    """Its own copy, from its first draw on, which has read the output up to `num_matched`."""
    num_matched: int = 0
    shortcut: "Shortcut | None" = None

    num_computed: int = 0
    """Tokens that are in the KV cache, once the steps launched so far have run."""
    num_in_flight: int = 0
    """Output tokens that launched steps draw, and that the host has not read yet."""
    draw_row: int = -1
    """The row of the latest of those in its step."""
    prefill_len: int = 0
    """Its length when it was last admitted: the prompt, and after a preemption the output so far."""
    num_scored: int = 0
    """Prompt tokens whose logits are not wanted, or are computed by the steps launched so far."""
    cached_tokens: int | None = None
    """How many prompt tokens the KV cache had when it was first admitted."""
    verdict: Verdict | None = None
    """Of its latest step, if that speculates. Until the next is settled, `num_computed` leaves out the
    drafts that it accepts."""
    num_fed: int = 0
    """Tokens that the device's drafter has seen since it took its slot."""
    finished: bool = False

    slot: int = -1
    """Its row in the block tables, the sampler's settings and the token counts, while it runs."""
    blocks: list[list[int]] = field(default_factory=list)
    """For each group of layers."""
    snapshot_at: tuple[int, ...] = ()
    """The lengths at which its prefill pauses, so that a recurrent state can be kept for reuse."""
    keys: list[bytes] = field(default_factory=list)

    @property
    def decoding(self) -> bool:
        return self.num_computed >= self.prefill_len

    @property
    def is_at_first_draw(self) -> bool:
        """Whether it has read no token since it took its slot."""
        return len(self.tokens) == self.prefill_len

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
        """The most positions that a decode takes blocks for. Three drafts in a row can be under way."""
        return 1 + (self.lookahead.max_accepted if self.lookahead else 3 * self.max_draft_len)

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs logits for every prompt token. A request's first sequence does that for all."""
        return self.sampling.prompt_logprobs and not self.index and self.num_scored < self.prompt_len - 1

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits it does not need."""
        return self.num_scored if self.scores_prompt else len(self.tokens) - 1

    @property
    def num_candidates(self) -> int:
        """How many of the likeliest tokens the host needs to see.

        A search needs so many that a full set of beams goes on even if every beam's likeliest tokens end it.
        """
        sampling = self.sampling
        searched = 0 if self.beam_group is None else sampling.beam_width * max(2, 1 + len(sampling.stop_ids))
        return max(searched, sampling.top_logprobs)

    def may_look_ahead(self, batch: int, limits: Limits) -> bool:
        """Lookahead pays only while the batch is small enough that extra rows are nearly free."""
        assert self.lookahead
        rows, length = self.lookahead.max_rows, len(self.tokens) + self.num_in_flight
        has_room = batch * rows <= limits.max_scored_rows and length + rows <= limits.max_seq_len
        return has_room and self.decoding and length >= self.prompt_len + self.sampling.min_tokens

    @staticmethod
    def digest(parent: bytes, tokens: "array[int]") -> bytes:
        return blake2b(bytes([len(parent)]) + parent + tokens.tobytes(), digest_size=16).digest()

    def key(self, count: int, block_size: int) -> bytes:
        """The prefix key of its first `count` blocks."""
        keys = self.keys = self.keys or [self.root or b""]
        while len(keys) <= count:
            end = len(keys) * block_size
            keys.append(self.digest(keys[-1], self.tokens[end - block_size : end]))
        return keys[count]

    def append(self, token: int) -> str | None:
        """Record an output token, and return the finish reason if it is the last."""
        self.tokens.append(token)
        if token in self.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.max_len else None
