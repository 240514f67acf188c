"""The highest throughput that a device allows a workload, from counted operations and bytes. No torch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmctl.bench.ideal_schedule import RequestShape, Steps, ideal_steps
from llmctl.runtime.checkpoint.blocks.base import MixerSpec
from llmctl.runtime.checkpoint.cache_specs import RecurrentState
from llmctl.runtime.checkpoint.config import ModelConfig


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
    fp8_weights: bool
    plain_bytes: int
    """The size of an activation, and of an unquantized weight."""
    kv_bytes: int
    """The size of a value in the KV cache."""
    int4_group: int | None = None
    """If the layers' weights are INT4, how many share a 16-bit scale."""

    @property
    def weight_bytes(self) -> float:
        """The least that one of the layers' weights takes."""
        if self.int4_group:
            return 0.5 + 2 / self.int4_group
        return 1 if self.fp8_weights else self.plain_bytes


class GemmWork(NamedTuple):
    """The GEMMs of some steps of one size, added up."""

    fp8_flops: float
    plain_flops: float
    """The head's, and the layers' unless they are FP8."""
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


def count_work(
    model: ModelConfig,
    precision: Precision,
    requests: Sequence[RequestShape],
    max_batch_size: int,
    max_num_tokens: int,
) -> Work:
    """The work of running `requests` in steps that stay within the two limits."""
    schedule = list(ideal_steps(requests, max_batch_size, max_num_tokens))
    attention_flops = cache_bytes = 0.0
    for mixer, layers in Counter(layer.mixer for layer in model.layers).items():
        for request, count in Counter(requests).items():
            flops, read = _mixer_work(mixer, precision, request)
            attention_flops += layers * count * flops
            cache_bytes += layers * count * read
    return Work(
        output_tokens=sum(request.output_tokens for request in requests),
        steps=sum(steps.repeats for steps in schedule),
        gemms=[_gemm_work(model, precision, steps) for steps in schedule],
        attention_flops=attention_flops,
        cache_bytes=cache_bytes,
    )


def _mixer_work(mixer: MixerSpec, precision: Precision, request: RequestShape) -> tuple[float, float]:
    """One layer's arithmetic on a request's prompt besides its GEMMs, and the bytes that decoding moves."""
    cache, flops = mixer.cache, mixer.flops_per_token * (request.input_tokens - request.cached_tokens)
    if isinstance(cache, RecurrentState):  # Each step reads it and writes it.
        return flops, 2 * cache.bytes_per_sequence(precision.plain_bytes) * request.decode_steps
    in_prompt, in_decode = _attended_pairs(request, cache.window)
    return flops + mixer.flops_per_pair * in_prompt, cache.bytes_per_token(precision.kv_bytes) * in_decode


def _gemm_work(model: ModelConfig, precision: Precision, steps: Steps) -> GemmWork:
    blocks = model.block_counts.items()
    active_weights = sum(count * block.active_parameters for block, count in blocks)
    layer_weights = sum(count * block.parameters_read(steps.tokens) for block, count in blocks)
    head_weights = model.vocab_size * model.hidden_size if steps.sampled_tokens else 0
    layer_flops, head_flops = 2 * active_weights * steps.tokens, 2 * head_weights * steps.sampled_tokens
    fp8_flops = layer_flops if precision.fp8_weights else 0.0
    weight_bytes = layer_weights * precision.weight_bytes + head_weights * precision.plain_bytes
    one_step = (fp8_flops, layer_flops - fp8_flops + head_flops, weight_bytes)
    return GemmWork(*(steps.repeats * amount for amount in one_step))


def _attended_pairs(request: RequestShape, window: int) -> tuple[float, float]:
    """One layer's query-key pairs in a request's prompt, and the keys that its decode steps read."""

    def pairs(length: int) -> float:
        reach = min(length, window or length)
        return reach * (reach + 1) / 2 + (length - reach) * reach

    fed_back = request.output_tokens - 1  # The last output token never is.
    prompt, whole = pairs(request.input_tokens), pairs(request.input_tokens + fed_back)
    # The tokens that one step accepts share one reading of the keys.
    return prompt - pairs(request.cached_tokens), (whole - prompt) * request.decode_steps / max(fed_back, 1)
