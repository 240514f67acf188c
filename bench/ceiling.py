"""The highest throughput that a device allows a workload, from counted operations and bytes."""

import functools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.weights.fp8 import FP8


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
class Formats:
    fp8_weights: bool
    plain_bytes: int
    """The size of an activation, and of an unquantized weight."""
    cache_bytes: int
    int4_group: int | None = None
    """If the layers' weights are INT4, how many share a 16-bit scale."""

    @property
    def weight_bytes(self) -> float:
        """The least that one of the layers' weights takes."""
        if self.int4_group:
            return 0.5 + 2 / self.int4_group
        return 1 if self.fp8_weights else self.plain_bytes


@dataclass(frozen=True)
class Work:
    """What any engine has to do for a set of requests. Padding and recomputing are not counted."""

    output_tokens: int
    fp8_flops: float
    plain_flops: float
    """The head, and the layers' products unless they are FP8."""
    attention_flops: float
    """Of the prompts. An output token's attention is counted as `cache_bytes`."""
    weight_bytes: float
    cache_bytes: float

    def seconds(self, rates: Rates) -> float:
        """Products, bound by arithmetic or by reading the weights, and then attention."""
        arithmetic = self.fp8_flops / rates.fp8_flops + self.plain_flops / rates.plain_flops
        attention = self.attention_flops / rates.plain_flops + self.cache_bytes / rates.read_bytes_per_s
        return max(arithmetic, self.weight_bytes / rates.read_bytes_per_s) + attention


def count_work(model: ModelConfig, formats: Formats, lengths: np.ndarray, steps: int) -> Work:
    """`lengths` holds each request's cached, input and output tokens. Each step reads the weights."""
    cached, inputs, outputs = lengths.astype(np.float64).T
    ends = inputs + outputs - 1  # The last output token is never fed back.
    layer_weights, head_weights = (
        model.num_layers * model.layer_parameters,
        model.vocab_size * model.hidden_size,
    )
    layer_flops = 2 * layer_weights * float((ends - cached).sum())
    prompt_pairs = output_pairs = 0.0
    for window, layers in Counter(model.windows).items():
        before, prompt, whole = (_pairs(size, window or math.inf) for size in (cached, inputs, ends))
        prompt_pairs += layers * (prompt - before)
        output_pairs += layers * (whole - prompt)
    layer_bytes = layer_weights * formats.weight_bytes
    return Work(
        output_tokens=int(outputs.sum()),
        fp8_flops=layer_flops if formats.fp8_weights else 0.0,
        plain_flops=2 * head_weights * float(outputs.sum()) + (0.0 if formats.fp8_weights else layer_flops),
        attention_flops=4 * model.num_heads * model.head_dim * prompt_pairs,
        weight_bytes=float(steps * (layer_bytes + head_weights * formats.plain_bytes)),
        cache_bytes=2 * model.num_kv_heads * model.head_dim * formats.cache_bytes * output_pairs,
    )


def _pairs(sizes: np.ndarray, window: float) -> float:
    """The query-key pairs of causal attention over sequences of these sizes."""
    reach = np.minimum(sizes, window)
    return float((reach * (reach + 1) / 2 + (sizes - reach) * reach).sum())


@functools.cache
def rates_of(device: torch.device, dtype: torch.dtype) -> Rates:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return KNOWN_RATES[name] if name in KNOWN_RATES and dtype.itemsize == 2 else measure_rates(device, dtype)


def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """Time a read that no cache can hold, and large products. It takes a fraction of a second."""
    on_gpu = device.type == "cuda"
    room = min(1 << 30, torch.cuda.mem_get_info(device)[0] // 2) if on_gpu else 1 << 28
    values = torch.ones(room // 4, device=device)
    read = values.nbytes / _best_seconds(values.sum, device)
    del values
    size = min(8192, math.isqrt(room // 16) // 256 * 256) if on_gpu else 768
    x = torch.randn(size, size, device=device, dtype=dtype)
    plain = fp8 = 2 * size**3 / _best_seconds(lambda: x @ x.T, device)
    if on_gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        x8, one = x.to(FP8), torch.ones((), device=device)
        product = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8 = 2 * size**3 / _best_seconds(lambda: product(x8, x8.T, one, one), device)
    return Rates(read, fp8, plain, "measured")


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    calls, best = 8 if device.type == "cuda" else 1, math.inf
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        best = min(best, (time.perf_counter() - start) / calls)
    return best
