"""What a caller asks of the executor, and what comes back."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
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
    beam_width: int = 1
    """Above 1, search with this many beams and return the best `n`."""
    length_penalty: float = 1.0
    """A finished beam's score is its log-probability over its length to this power."""
    repetition_penalty: float = 1.0
    """Scales down the logits of tokens that are in the prompt or the output."""
    presence_penalty: float = 0.0
    """Subtracted from the logits of tokens that are in the output."""
    frequency_penalty: float = 0.0
    """Subtracted from them once for each time that they are."""
    min_tokens: int = 0
    """No EOS or stop token is drawn before this many tokens."""
    cache_priority: int = 35
    """From 0 to 100. Of the cached blocks that nobody is using, those of lower priority are evicted first."""
    stop: str | Sequence[str] | None = None
    """End where the text first holds one of these. The text is cut before it."""
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    logprobs: bool = False
    """Record each output token's log-probability after penalties, before any temperature or filter."""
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
        check("beam_width", Integral, 1, math.inf, "a positive integer")
        check(
            "min_tokens", Integral, 0, self.max_tokens, f"an integer from 0 to max_tokens, {self.max_tokens}"
        )
        check("cache_priority", Integral, 0, 100, "an integer from 0 to 100")
        check("repetition_penalty", Real, 0.01, 100, "from 0.01 to 100")
        for name in ("presence_penalty", "frequency_penalty", "length_penalty"):
            check(name, Real, -10, 10, "from -10 to 10")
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
        if self.beam_width > 1:
            self._check_beams()
        elif self.length_penalty != 1:
            raise InputError("length_penalty ranks beams, so it needs a beam_width above 1")

    def _check_beams(self) -> None:
        if self.n > self.beam_width:
            raise InputError(f"n is {self.n}, but a beam_width of {self.beam_width} finds only that many")
        clashes = {
            "sampling": self.effective_temperature or self.min_p,
            "penalties": self.penalizes,
            "min_tokens": self.min_tokens,
            "stop strings": self.stop_strings,
        }
        if clash := next(filter(clashes.get, clashes), None):
            raise InputError(f"a beam_width above 1 can't be combined with {clash}")

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.top_k is None and self.top_p is None else 1.0


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter for a request. The path may be left out once its name or id has been used with one."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str] = ""

    def __post_init__(self) -> None:
        kinds = zip(vars(self).values(), (str, Integral, str | PathLike), strict=True)
        if not all(isinstance(value, kind) for value, kind in kinds):
            raise InputError(f"a LoRARequest takes a name, an integer id and a path, not {self}")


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
