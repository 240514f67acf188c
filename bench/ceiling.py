"""The highest throughput that a device allows a workload, from counted operations and bytes. No torch."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmctl.bench.ideal_schedule import RequestShape, Steps, ideal_steps
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.cache_specs import RecurrentState
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.weight_sizes import head_matrix, layer_matrices


@dataclass(frozen=True)
class Rates:
    read_bytes_per_s: float
    fp8_flops: float
    plain_flops: float
    """In the activations' type."""
    source: str = "table"

    def times(self, devices: int) -> "Rates":
        """Of several devices that split the work evenly, and exchange results for free."""
        rates = (self.read_bytes_per_s, self.fp8_flops, self.plain_flops)
        return Rates(devices * rates[0], devices * rates[1], devices * rates[2], self.source)


KNOWN_RATES = {
    "NVIDIA H100 80GB HBM3": Rates(3.06e12, 1294e12, 790e12),
    "NVIDIA H200": Rates(4.38e12, 1280e12, 790e12),
}
"""For 16-bit activations. The PCIe and NVL cards have other names, and are measured."""


@dataclass(frozen=True)
class Precision:
    storage: Storage | None
    """How the layers' weights are quantized."""
    plain_bytes: int
    """The size of an activation, and of an unquantized weight."""
    kv_bytes: int
    """The size of a value in the KV cache."""


class GemmWork(NamedTuple):
    """The GEMMs of some steps of one size, added up."""

    fp8_flops: float
    plain_flops: float
    """Of all weights but the FP8 ones."""
    weight_bytes: float

    def seconds(self, rates: Rates) -> float:
        """The arithmetic and the reading of the weights overlap, so the longer one counts."""
        arithmetic = self.fp8_flops / rates.fp8_flops + self.plain_flops / rates.plain_flops
        return max(arithmetic, self.weight_bytes / rates.read_bytes_per_s)


@dataclass(frozen=True)
class Work:
    """What any engine has to do for a set of requests. Padding and recomputing are not counted."""

    output_tokens: int
    steps: int
    gemms: list[GemmWork]
    attention_flops: float
    """Of the prompts. A decode step's attention is bound by `cache_bytes` instead."""
    cache_bytes: float
    """What the decode steps read from the KV cache, and read and write of recurrent states."""

    def seconds(self, rates: Rates) -> float:
        """Each step's GEMMs, and then its attention. One step's arithmetic hides no other step's reading."""
        attention = self.attention_flops / rates.plain_flops + self.cache_bytes / rates.read_bytes_per_s
        return sum(each.seconds(rates) for each in self.gemms) + attention

    def totals(self) -> dict[str, float]:
        """The counts over all steps, as a report holds them."""
        return {
            "output_tokens": self.output_tokens,
            "steps": self.steps,
            **{name: math.fsum(getattr(each, name) for each in self.gemms) for name in GemmWork._fields},
            "attention_flops": self.attention_flops,
            "cache_bytes": self.cache_bytes,
        }


class ModelCost:
    """The work of one step, or of one request, of a model at a precision."""

    def __init__(self, model: ModelConfig, precision: Precision) -> None:
        self._precision, self._head = precision, head_matrix(model.vocab_size, model, precision.storage)
        self._mixers = Counter(layer.mixer for layer in model.layers)
        self._flops = {True: 0.0, False: 0.0}
        """For one token, by whether they are in FP8."""
        self._bytes: dict[ExpertsSpec | None, float] = defaultdict(float)
        for matrix, count in layer_matrices(model, precision.storage).items():
            share = matrix.experts.top_k / matrix.experts.num_experts if matrix.experts else 1
            self._flops[matrix.algo == "fp8"] += 2 * count * matrix.parameters * share
            self._bytes[matrix.experts] += count * matrix.least_bytes(precision.plain_bytes)

    def gemms(self, steps: Steps) -> GemmWork:
        """A step reads only the experts that even routing touches, and the head only if it samples."""
        repeats, tokens, sampled = steps
        read = sum(
            size * (experts.experts_touched(tokens) / experts.num_experts if experts else 1)
            for experts, size in self._bytes.items()
        )
        read += self._head.least_bytes(self._precision.plain_bytes) if sampled else 0
        plain_flops = self._flops[False] * tokens + 2 * self._head.parameters * sampled
        return GemmWork(repeats * self._flops[True] * tokens, repeats * plain_flops, repeats * read)

    def mixers(self, request: RequestShape) -> tuple[float, float]:
        """The arithmetic on a request's prompt besides its GEMMs, and the bytes that decoding it moves."""
        flops = moved = 0.0
        for mixer, layers in self._mixers.items():
            flops += layers * mixer.flops_per_token * (request.input_tokens - request.cached_tokens)
            if isinstance(cache := mixer.cache, RecurrentState):  # Each step reads it and writes it.
                moved += (
                    layers * 2 * cache.bytes_per_sequence(self._precision.plain_bytes) * request.decode_steps
                )
            else:
                in_prompt, in_decode = _attended_pairs(request, cache.window)
                flops += layers * mixer.flops_per_pair * in_prompt
                moved += layers * cache.bytes_per_token(self._precision.kv_bytes) * in_decode
        return flops, moved


def count_work(
    cost: ModelCost, requests: Sequence[RequestShape], max_batch_size: int, max_num_tokens: int
) -> Work:
    """The work of running `requests` in steps that stay within the two limits."""
    schedule = list(ideal_steps(requests, max_batch_size, max_num_tokens))
    mixers = [(count, *cost.mixers(request)) for request, count in Counter(requests).items()]
    return Work(
        output_tokens=sum(request.output_tokens for request in requests),
        steps=sum(steps.repeats for steps in schedule),
        gemms=list(map(cost.gemms, schedule)),
        attention_flops=sum(count * flops for count, flops, _ in mixers),
        cache_bytes=sum(count * moved for count, _, moved in mixers),
    )


def _attended_pairs(request: RequestShape, window: int) -> tuple[float, float]:
    """One layer's query-key pairs in a request's prompt, and the keys that its decode steps read."""

    def pairs(length: int) -> float:
        reach = min(length, window or length)
        return reach * (reach + 1) / 2 + (length - reach) * reach

    fed_back = request.output_tokens - 1  # The last output token never is.
    prompt, whole = pairs(request.input_tokens), pairs(request.input_tokens + fed_back)
    # The tokens that one step accepts share one reading of the keys.
    return prompt - pairs(request.cached_tokens), (whole - prompt) * request.decode_steps / max(fed_back, 1)
