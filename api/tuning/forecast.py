"""The metrics of an engine that wastes nothing, in closed form, so that thousands of settings take no time.

It uses the ceiling's costs, for requests of the mean length that replace each other in waves.
"""

from functools import cache
from typing import NamedTuple

from llmctl.bench.ceiling import ModelCost, Rates
from llmctl.bench.ideal_schedule import RequestShape, Steps

THROUGHPUTS = ("output_tokens_per_s", "total_tokens_per_s", "requests_per_s", "goodput_per_s")


class Load(NamedTuple):
    num_requests: int
    concurrency: int | None
    request_rate: float | None
    max_batch_size: int
    """Or what the KV cache holds, if that is less."""
    max_num_tokens: int


class Ideal(NamedTuple):
    """By a metric's name, without its statistic."""

    expected: dict[str, float]
    bounds: dict[str, float]
    """No run has a higher throughput or a lower latency, unless it speculates or finds more in its cache."""


class _Wave(NamedTuple):
    """The life of one batch of requests."""

    batch: float
    seconds: float
    prompt_steps: float
    prompt_step_seconds: float


class Forecast:
    def __init__(self, cost: ModelCost, rates: Rates, request: RequestShape) -> None:
        self._cost, self._rates, self._request = cost, rates, request
        self._prompt, self._output = request.input_tokens - request.cached_tokens, request.output_tokens
        flops, moved = cost.mixers(request)
        self._prompt_attention, self._decode_attention = (
            flops / rates.plain_flops,
            moved / rates.read_bytes_per_s,
        )
        self.of = cache(self._of)

    def _of(self, load: Load) -> Ideal:
        in_flight = min(load.concurrency or load.num_requests, load.num_requests)
        full = wave = self._wave(min(in_flight, load.max_batch_size), load.max_num_tokens)
        capacity = full.batch / full.seconds
        # The last requests decode with no new prompts to share their steps.
        seconds = load.num_requests / capacity + (full.prompt_steps - 1) * self._step(
            full.batch / 2, full.batch / 2
        )
        waiting = float(in_flight - 1)
        if rate := load.request_rate:
            batch = 1.0
            while batch < full.batch and batch / self._wave(batch, load.max_num_tokens).seconds < rate:
                batch *= 1.1
            wave = self._wave(min(batch, full.batch), load.max_num_tokens)
            waiting = load.num_requests * max(0.0, 1 - capacity / rate)
            seconds = max(seconds, load.num_requests / rate + wave.seconds)
        prefilled = min(waiting + 1, wave.batch)
        first = (prefilled / wave.batch * wave.prompt_steps + 0.5) * wave.prompt_step_seconds
        first += (waiting + 1 - prefilled) / capacity
        alone = self._step(self._prompt, 1) + self._prompt_attention, self._step(1, 1)
        expected = self._metrics(load.num_requests / seconds, first, wave.seconds / self._output)
        expected |= {
            "duration_s": seconds,
            "itl_ms.p99": 1e3 * wave.prompt_step_seconds,
            "peak_batch": wave.batch,
        }
        return Ideal(expected, self._metrics(capacity, *alone))

    def _wave(self, batch: float, tokens: int) -> _Wave:
        """A step's tokens are shared by prompts and outputs, which limits how many requests are decoding."""
        batch = max(1.0, min(batch, tokens * self._output / (self._prompt + self._output)))
        prompts = batch * self._prompt
        steps = max(1.0, prompts / max(tokens - batch, 1))
        each = self._step(prompts / steps + batch, batch) + batch * self._prompt_attention / steps
        decoding = max(self._output - steps, 0) * self._step(batch, batch) + batch * self._decode_attention
        return _Wave(batch, steps * each + decoding, steps, each)

    def _step(self, tokens: float, sampled: float) -> float:
        return self._cost.gemms(Steps(1, tokens, sampled)).seconds(self._rates)

    def _metrics(self, per_second: float, first: float, step: float) -> dict[str, float]:
        sizes = self._output, self._request.input_tokens + self._output, 1, 1
        latencies = {
            "ttft_ms": first,
            "tpot_ms": step,
            "itl_ms": step,
            "e2e_ms": first + (self._output - 1) * step,
        }
        return {
            **{name: per_second * size for name, size in zip(THROUGHPUTS, sizes, strict=True)},
            **{name: 1e3 * seconds for name, seconds in latencies.items()},
        }
