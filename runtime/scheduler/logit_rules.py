"""What a request adds to its logits before a draw: its biases, and minus infinity for what it forbids."""

from array import array

import numpy as np

from llmctl.runtime.scheduler.sampling import Sampling


class LogitRules:
    """Made once for a request, so that a step only looks its edits up."""

    def __init__(self, sampling: Sampling, prompt_len: int) -> None:
        always = sampling.logit_bias | {run[0]: -np.inf for run in sampling.banned if len(run) == 1}
        self._always = np.array(list(always), np.int64), np.array(list(always.values()), np.float32)
        self._stop_ids, self._min_len = list(sampling.stop_ids), prompt_len + sampling.min_tokens
        self._endings: dict[tuple[int, ...], list[int]] = {}
        """The tokens that would complete a banned run, by what comes before them."""
        for *start, last in sampling.banned:
            if start:
                self._endings.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._endings}
        self.forbids = bool(sampling.banned or sampling.min_tokens) or -np.inf in always.values()
        self.depend_on_tokens = bool(self._endings or sampling.penalties)
        """Whether a draw's edits depend on the draws before it, so that drafts can't be verified at once."""
        self._lasting = _lasts(sampling)

    @classmethod
    def of(cls, sampling: Sampling, prompt_len: int) -> "LogitRules | None":
        """None for a request that plain draws serve."""
        return cls(sampling, prompt_len) if sampling.min_tokens or _lasts(sampling) else None

    def apply_after(self, length: int) -> bool:
        """Whether the draw after so many tokens needs more than the plain sampler."""
        return self._lasting or length < self._min_len

    def edits(self, tokens: "array[int]", *, must_end: bool) -> tuple[np.ndarray, np.ndarray]:
        """The token ids, and what is added to their logits, for the draw after these tokens.

        An output `must_end` once its grammar is complete, even before `min_tokens`.
        """
        banned = [last for size in self._lengths for last in self._endings.get(tuple(tokens[-size:]), ())]
        if len(tokens) < self._min_len and not must_end:
            banned += self._stop_ids
        if not banned:
            return self._always
        ids, amounts = self._always
        return np.append(ids, banned), np.append(amounts, np.full(len(banned), -np.inf, np.float32))


def _lasts(sampling: Sampling) -> bool:
    """Whether every draw needs more than the plain sampler."""
    edits = sampling.logit_bias or sampling.banned or sampling.penalties
    return bool(edits or sampling.top_logprobs or sampling.beam_width > 1)
