"""A recipe's `bench` section."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from llmctl.recipes.section import Section


def _length(value: Any) -> int | str:
    text = str(value).strip().lower()
    if re.fullmatch(r"\d{1,9}(\.0*)?", text) and float(text) >= 1:
        return int(float(text))
    if match := re.fullmatch(r"(uniform|normal):(\d{1,9}):(\d{1,9})", text):
        first, second = int(match[2]), int(match[3])
        if first >= 1 and (match[1] == "normal" or first <= second):
            return text
    raise ValueError(f"expected a positive integer, uniform:LOW:HIGH or normal:MEAN:DEVIATION, not {value!r}")


Length = Annotated[int | str, BeforeValidator(_length)]


class GoodputConfig(Section):
    """The latencies within which a request counts towards goodput."""

    ttft_ms: float | None = Field(default=None, gt=0)
    """Time to the first token."""
    tpot_ms: float | None = Field(default=None, gt=0)
    """Time for each output token after the first."""
    e2e_ms: float | None = Field(default=None, gt=0)
    """Time to the last token."""


class BenchConfig(Section):
    """The workload that `bench` runs where its flags say nothing else."""

    isl: Length | None = None
    """Input tokens a request: N, `uniform:LOW:HIGH` or `normal:MEAN:DEVIATION`. Default: 128. It cuts a
    data set's prompts."""
    osl: Length | None = None
    """Output tokens a request, written like `isl`. Default: what the data set says, else 128."""
    dataset: str | None = Field(default=None, min_length=1)
    """A file, a folder, `cnn_dailymail` or another hub set to take prompts from, in place of random ids."""
    num_requests: PositiveInt | None = None
    """How many requests. Default: all of a file; else two full batches on a GPU, and a few on a CPU."""
    prefix_len: NonNegativeInt = 0
    """This many of a synthetic prompt's first tokens are shared with other requests."""
    num_prefixes: PositiveInt = 1
    """How many different shared prefixes there are."""
    concurrency: PositiveInt | None = None
    """The most requests in flight. Default: no limit."""
    request_rate: float | None = Field(default=None, gt=0)
    """Requests a second, as Poisson arrivals. Default: all at once."""
    temperature: float | None = Field(default=None, ge=0)
    """Sample at this temperature. Default: greedy, unless `top_k` or `top_p` is given."""
    top_k: NonNegativeInt | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample among the likeliest tokens that together reach this probability."""
    lora: str | None = Field(default=None, min_length=1)
    """Adapters that the requests use in turn: one's folder, a folder of those, or `random:COUNT:RANK`."""
    seed: NonNegativeInt = 0
    """Fixes the prompts, their lengths, the arrival times and the sampling."""
    repeat: PositiveInt = 1
    """Time the workload this many times, and report the mean and the spread."""
    goodput: GoodputConfig = Field(default_factory=GoodputConfig)
