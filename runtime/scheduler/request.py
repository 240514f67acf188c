"""What a caller asks of the executor, and what comes back."""

from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar

from llmctl.recipes.errors import InputError
from llmctl.runtime.scheduler.params import SamplingParams as SamplingParams
from llmctl.runtime.text.message import AssistantMessage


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
    """`stop`, `length`, `cancelled` or `error`; None while it runs."""
    logprobs: list[float] | None = None
    token_times: list[float] = field(default_factory=list, repr=False, compare=False)
    """When each token was ready, on the clock of `time.perf_counter`."""
    top_logprobs: list[dict[int, float]] | None = None
    """For each token, the log-probabilities of the likeliest token ids at its place, the likeliest first."""
    stop_reason: str | int | None = None
    """The stop string, or the one of `stop_token_ids`, that ended it."""
    cumulative_logprob: float | None = None
    """The sum of the tokens' log-probabilities. Known with `logprobs`, `best_of` or beams."""
    text_ends: list[int] = field(default_factory=list, repr=False, compare=False)
    """How long the text was after each token."""
    message: AssistantMessage | None = None
    """For a chat: the text taken apart into reasoning, content and tool calls."""
    prompt_logprobs: list[Any] | None = field(default=None, repr=False)
    """The prompt's alternatives, where TensorRT-LLM keeps them. Only `LLM` fills this in."""
    generation_logits: ClassVar[None] = None
    """Scripts for TensorRT-LLM look here, and in `context_logits`, even if they have asked for none."""

    @property
    def length(self) -> int:
        return len(self.token_ids)


@dataclass(slots=True, eq=False)
class RequestOutput:
    """A request's results so far. It is filled in as steps end."""

    request_id: int
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt: str | None = None
    prompt_logprobs: list[float] | None = None
    cached_tokens: int = 0
    """How many prompt tokens were found in the KV cache."""
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True)
    """Like an output's `top_logprobs`, for each prompt token after the first."""
    context_logits: ClassVar[None] = None

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in reversed(self.outputs))  # The last one starts last.
