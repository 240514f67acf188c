"""`SamplingParams`: how a request is continued. Every field is checked and converted here, once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from llmctl.recipes.errors import InputError
from llmctl.runtime.scheduler.param_values import plain, require_within_limits
from llmctl.runtime.text.guided import GuidedDecodingParams

MAX_SAMPLES = 16_384
MAX_TOP_LOGPROBS = 100
MAX_LOGIT_BIAS = 10_000


def _rule(expected: str, **bounds: Any) -> Any:
    """A field's bounds, and the words in which an error states them."""
    return Field(description=expected, **bounds)


Positive = Annotated[int, _rule("a positive integer", ge=1)]
MaybePositive = Annotated[int | None, _rule("a positive integer or None", ge=1)]
Penalty = Annotated[float, _rule("from -10 to 10", ge=-10, le=10)]
Switch = Annotated[bool, _rule("True or False")]
SwitchOrCount = Annotated[
    bool | Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)],
    _rule(f"True, False or an integer from 0 to {MAX_TOP_LOGPROBS}"),
]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[Text | Sequence[Text] | None, _rule("a string or a list of strings, none of them empty")]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is continued. Greedy, unless `temperature`, `top_k` or `top_p` asks for sampling."""

    max_tokens: MaybePositive = 32
    """None goes on for as long as `max_seq_len` and the KV cache allow."""
    temperature: Annotated[float | None, _rule("a finite number, 0 or more", ge=0, le=1e30)] = None
    """0 is greedy. Left out, it is 1 if `top_k` or `top_p` is given, else 0."""
    top_k: Annotated[int | None, _rule("an integer, -1 or more", ge=-1)] = None
    """Keep the k likeliest tokens, and any that tie with the last. 0 and -1 keep all."""
    top_p: Annotated[float | None, _rule("above 0 and at most 1", gt=0, le=1)] = None
    """Of those, keep the likeliest that together reach this probability."""
    min_p: Annotated[float, _rule("from 0 to 1", ge=0, le=1)] = 0.0
    """When sampling, drop tokens less likely than this share of the likeliest."""
    seed: Annotated[int | None, _rule("an integer")] = None
    n: Annotated[int, _rule(f"a positive integer, at most {MAX_SAMPLES:,}", ge=1, le=MAX_SAMPLES)] = 1
    """How many continuations."""
    best_of: Annotated[int | None, _rule(f"an integer from n to {MAX_SAMPLES:,}", ge=1, le=MAX_SAMPLES)] = (
        None
    )
    """Sample this many, and return the `n` likeliest once all have ended."""
    beam_width: Positive = 1
    """Above 1, search with this many beams and return the best `n`."""
    length_penalty: Penalty = 1.0
    """A finished beam's score is its log-probability over its length to this power."""
    repetition_penalty: Annotated[float, _rule("from 0.01 to 100", ge=0.01, le=100)] = 1.0
    """Scales down the logits of tokens that are in the prompt or the output."""
    presence_penalty: Penalty = 0.0
    """Subtracted from the logits of tokens that are in the output."""
    frequency_penalty: Penalty = 0.0
    """Subtracted from them once for each time that they are."""
    logit_bias: Annotated[
        Mapping[int, Annotated[float, Field(le=MAX_LOGIT_BIAS)]] | None,
        _rule(f"a mapping from token ids to numbers up to {MAX_LOGIT_BIAS:,}"),
    ] = None
    """Added to these tokens' logits, before the penalties. Minus infinity bans a token."""
    bad_words: Texts = None
    """Never complete the tokens of one of these, as written or after a space."""
    bad_token_ids: Annotated[
        Sequence[int | Annotated[Sequence[int], Field(min_length=1)]] | None,
        _rule("a list of token ids, or of lists of them"),
    ] = None
    """Never draw one of these tokens, or complete one of these runs of tokens."""
    min_tokens: Annotated[int, _rule("an integer from 0 to max_tokens", ge=0)] = 0
    """No EOS, stop token or stop string ends the output before this many tokens."""
    cache_priority: Annotated[int, _rule("an integer from 0 to 100", ge=0, le=100)] = 35
    """Of the KV cache's blocks that nobody is using, those of lower priority are evicted first."""
    stop: Texts = None
    """End where the text first holds one of these. The text is cut before it."""
    stop_token_ids: Annotated[Sequence[int] | None, _rule("a list of integers")] = None
    include_stop_str_in_output: Switch = False
    """Keep the stop string, or the text of one of `stop_token_ids`, in the text."""
    end_id: Annotated[int | None, _rule("a token id, or -1", ge=-1)] = None
    """The end token, in place of the model's own. -1 is none."""
    ignore_eos: Switch = False
    truncate_prompt_tokens: MaybePositive = None
    """Keep only so many of the prompt's last tokens."""
    add_special_tokens: Switch = True
    """Let the tokenizer add its BOS token to a prompt that is text."""
    skip_special_tokens: Switch = True
    """Leave special tokens out of the output's text."""
    detokenize: Switch = True
    logprobs: SwitchOrCount = False
    """Record each output token's log-probability: after biases and penalties, before temperature and filters.
    A number here, or for `prompt_logprobs`, also raises `top_logprobs` to it."""
    prompt_logprobs: SwitchOrCount = False
    """Record the log-probability of each prompt token after the first."""
    top_logprobs: Annotated[
        int, _rule(f"an integer from 0 to {MAX_TOP_LOGPROBS}", ge=0, le=MAX_TOP_LOGPROBS)
    ] = 0
    """Record so many of the likeliest tokens at each output token, and at each scored prompt token."""
    guided_decoding: GuidedDecodingParams | None = None
    """The form that the output must have. A mapping of that class's fields does as well."""

    def __post_init__(self) -> None:
        if self.guided_decoding is not None:
            object.__setattr__(self, "guided_decoding", GuidedDecodingParams.of(self.guided_decoding))
        for name, default, validator, expected in _rules():
            if (given := getattr(self, name)) is default:
                continue
            try:
                require_within_limits(name, given)
                value = plain(given)
                if isinstance(default, bool):
                    value = _switch(name, value, default)
                object.__setattr__(self, name, validator.validate_python(value, strict=True))
            except (OverflowError, RecursionError):
                raise InputError(f"{name} must be {expected}, and what was given is far too large") from None
            except (ValidationError, TypeError):
                raise InputError(f"{name} must be {expected}, not {given!r:.60}") from None
        counts = [count for count in (self.logprobs, self.prompt_logprobs) if count is not True]
        object.__setattr__(self, "top_logprobs", max([self.top_logprobs, *counts]))
        self._check_together()

    def _check_together(self) -> None:
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}, more than max_tokens, {self.max_tokens}")
        if self.stop_strings and not self.detokenize:
            raise InputError("stop strings are matched on the text, so they need detokenize=True")
        if self.best_of and self.best_of < self.n:
            raise InputError(f"n is {self.n}, but a best_of of {self.best_of} samples only that many")
        if self.beam_width == 1:
            if self.length_penalty != 1:
                raise InputError("length_penalty ranks beams, so it needs a beam_width above 1")
            return
        if self.n > self.beam_width:
            raise InputError(f"n is {self.n}, but a beam_width of {self.beam_width} finds only that many")
        clashes = {
            "sampling": self.effective_temperature or self.min_p,
            "best_of": self.num_sampled > self.n,
            "penalties": self.penalizes,
            "logit_bias": self.logit_bias,
            "banned words": self.bad_words or self.bad_token_ids,
            "min_tokens": self.min_tokens,
            "stop strings": self.stop_strings,
        }
        if clash := next(filter(clashes.get, clashes), None):
            raise InputError(f"a beam_width above 1 can't be combined with {clash}")

    @property
    def num_sampled(self) -> int:
        return self.best_of or self.n

    @property
    def keeps_logprobs(self) -> bool:
        return self.logprobs is not False or self.top_logprobs > 0

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return _texts(self.stop)

    @property
    def banned_words(self) -> tuple[str, ...]:
        return _texts(self.bad_words)

    @property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.top_k is None and self.top_p is None else 1.0


@cache
def _rules() -> list[tuple[str, Any, TypeAdapter, str]]:
    """Each field's name, default, validator and expectation."""
    hints = get_type_hints(SamplingParams, include_extras=True)
    return [
        (each.name, each.default, TypeAdapter(hint), hint.__metadata__[0].description)
        for each, hint in zip(fields(SamplingParams), hints.values(), strict=True)
        if each.name != "guided_decoding"  # It checks itself.
    ]


def _switch(name: str, value: Any, default: bool) -> Any:
    """Other engines take None for a switch that is left alone, and a count for log-probabilities."""
    if type(value) is int and value >= 0 and not name.endswith("logprobs"):
        return bool(value)
    return default if value is None else value


def _texts(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())
