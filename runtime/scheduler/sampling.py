"""A request's sampling settings as the executor takes them: plain data, with nothing left open."""

import msgspec
import numpy as np

SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),
        ("seed", "u8"),
        ("position", "i4"),
        ("logprobs", "i4"),
    ]
)
"""What the sampler needs for one row of logits, which travels as eight int32 words."""
POSITION_WORD = 6

COLDEST, HOTTEST = 1e-6, 1e6
"""Temperatures are held within these, so that float32 can scale by them."""


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`SamplingParams` describes the fields of the same name."""

    max_len: int
    """Of the prompt and the output together."""
    open_ended: bool = False
    """Lower `max_len` to what the KV cache holds, in place of refusing the request."""
    seeds: list[int]
    """One for each output."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    beam_width: int = 1
    length_penalty: float = 1.0
    penalties: tuple[float, float, float] | None = None
    """For repetition, presence and frequency."""
    logit_bias: dict[int, float] = {}
    banned: list[list[int]] = []
    """Runs of tokens that must not be completed."""
    grammar: str | None = None
    """In llguidance's JSON."""
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    cache_priority: int = 35
    logprobs: bool = False
    prompt_logprobs: bool = False
    score_from: int = 0
    """Only the prompt tokens after this position get log-probabilities, so those before it may be cached."""
    top_logprobs: int = 0

    def settings(self, seed: int) -> np.ndarray:
        temperature = self.temperature and min(max(self.temperature, COLDEST), HOTTEST)
        values = temperature, max(self.top_p, 1e-30), self.min_p, self.top_k, seed, 0, self.logprobs
        return np.array(values, SETTINGS)
