"""What a caller asks of the executor, and what comes back."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from llmctl.recipes.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is continued. Greedy, unless `temperature`, `top_k` or `top_p` asks for sampling."""

    max_tokens: int = 32
    temperature: float | None = None
    """0 is greedy. Left out, it is 1 if `top_k` or `top_p` is given, else 0."""
    top_k: int | None = None
    """Keep the k likeliest tokens, and any that tie with the last. 0 keeps all."""
    top_p: float | None = None
    """Of those, keep the likeliest that together reach this probability."""
    min_p: float = 0.0
    """When sampling, drop tokens less likely than this share of the likeliest."""
    seed: int | None = None
    n: int = 1
    """How many continuations."""
    stop: str | Sequence[str] | None = None
    """End where the text first holds one of these. The text is cut before it."""
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    logprobs: bool = False
    """Record each output token's log-probability under the model, before any temperature or filter."""
    prompt_logprobs: bool = False
    """Record the log-probability of each prompt token after the first."""

    def __post_init__(self) -> None:
        def check(name: str, kind: type, low: float, high: float, expected: str) -> None:
            value: Any = getattr(self, name)
            if value is None and getattr(SamplingParams, name) is None:
                return
            if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
                raise InputError(f"{name} must be {expected}, not {value!r}")

        check("max_tokens", Integral, 1, math.inf, "a positive integer")
        check("n", Integral, 1, math.inf, "a positive integer")
        check("temperature", Real, 0, 1e30, "a finite number, 0 or more")
        check("top_k", Integral, 0, math.inf, "an integer, 0 or more")
        check("top_p", Real, math.ulp(0), 1, "above 0 and at most 1")
        check("min_p", Real, 0, 1, "from 0 to 1")
        check("seed", Integral, -math.inf, math.inf, "an integer")
        if not isinstance(self.stop, str | Collection | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise InputError(f"stop must hold strings that are not empty, not {self.stop!r}")
        ids = self.stop_token_ids or ()
        if not isinstance(ids, Collection) or not all(isinstance(token, Integral) for token in ids):
            raise InputError(f"stop_token_ids must be a list of integers, not {ids!r}")
        if self.stop_strings and not self.detokenize:
            raise InputError("stop strings are matched on the text, so they need detokenize=True")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.top_k is None and self.top_p is None else 1.0


@dataclass(slots=True)
class CompletionOutput:
    """One continuation. Its fields only grow, so a stream can print whatever is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Includes the token that ended it."""
    finish_reason: str | None = None
    """`stop`, `length` or `cancelled`; None while it runs."""
    logprobs: list[float] | None = None
    token_times: list[float] = field(default_factory=list, repr=False)
    """When each token reached the host, on the clock of `time.perf_counter`."""


@dataclass(slots=True, eq=False)
class RequestOutput:
    """A request's results so far. The executor fills it in as steps end."""

    request_id: int
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt: str | None = None
    prompt_logprobs: list[float] | None = None
    cached_tokens: int = 0
    """How many prompt tokens were found in the cache."""

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)
