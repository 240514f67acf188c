"""The body of each endpoint."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from llmctl.serve.protocol.body import Body, Object, expecting
from llmctl.serve.protocol.conversation import Conversation, Message
from llmctl.serve.protocol.forms import Form

MAX_N = 128
MAX_PROMPTS = 2048
MAX_TOP_LOGPROBS = 20
MAX_ITEMS = 1024
"""In each of `stop`, `stop_token_ids`, `bad_words` and `logit_bias`."""

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(max_length=MAX_ITEMS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Generate(Form):
    """The fields of both completions and chats. `SamplingParams` describes most."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    n: int = Field(default=1, ge=1, le=MAX_N)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=MAX_ITEMS)
    stop: Annotated[str | Texts, expecting(f"a string, or a list of up to {MAX_ITEMS:,}")] = []
    stop_token_ids: TokenIds = Field(default=[], max_length=MAX_ITEMS)
    bad_words: Texts = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prompt_cache_key: str | None = None
    """With replicas, requests that share it run on the same one."""
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Object | None = None
    """These three label a request for its sender, and ask nothing of us."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream: true")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def prompts(self) -> list[Any]:
        """Each in a form that `PromptEncoder` takes."""
        raise NotImplementedError


class Completion(Generate):
    prompt: Annotated[
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_PROMPTS)]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS)],
        expecting(f"a string or a list of token ids, or a list of up to {MAX_PROMPTS:,} of either"),
    ]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _check_completion(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of can only equal n; ask for n choices with logprobs, and pick among them")
        if self.most_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless echo is true")
        return self

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class ChatCompletion(Generate, Conversation):
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Annotated[str | Object | None, expecting("a string or an object")] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = Field(default=["text"], max_length=1)

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self

    @property
    def prompts(self) -> list[Any]:
        choice = self.tool_choice or ("auto" if self.tools else None)
        return [{**self.chat, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}]


class Tokenize(Conversation):
    """Of a `prompt`, or of `messages`."""

    model: str | None = None
    prompt: str = ""
    messages: Annotated[list[Message], Field(fail_fast=True)] = []
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        given = self.model_fields_set - {"model"}
        allowed = Conversation.model_fields.keys() if self.messages else {"prompt", "add_special_tokens"}
        if given - allowed or not given & {"prompt", "messages"}:
            raise ValueError(
                "give either prompt and perhaps add_special_tokens, or messages and their options"
            )
        return self


class Detokenize(Body):
    model: str | None = None
    tokens: TokenIds
