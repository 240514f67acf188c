"""How fast this machine's device reads and multiplies: from the table, or else measured."""

import functools
import math
import time
from collections.abc import Callable

import torch

from llmctl.bench.ceiling import KNOWN_RATES, Rates
from llmctl.runtime.weights.fp8 import FP8


@functools.cache
def rates_of(device: torch.device, dtype: torch.dtype) -> Rates:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return KNOWN_RATES[name] if name in KNOWN_RATES and dtype.itemsize == 2 else measure_rates(device, dtype)


def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """Time a read that no on-chip memory can hold, and large GEMMs. It takes a fraction of a second."""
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
        gemm = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
        fp8 = 2 * size**3 / _best_seconds(lambda: gemm(x8, x8.T, one, one), device)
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
