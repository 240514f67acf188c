"""Throughput and latency from a run's token times, defined as `vllm bench serve` defines them."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llmctl.bench.report import STATISTICS, flatten
from llmctl.bench.timed_run import Run
from llmctl.recipes.bench_options import GoodputConfig


def measure(run: Run, goodput: GoodputConfig) -> dict[str, Any]:
    times = [np.array(request.outputs[0].token_times) for request in run.requests]
    counts = np.array([len(each) for each in times])
    firsts, lasts = np.array([(each[0], each[-1]) for each in times]).T
    latencies = {
        "ttft_ms": 1e3 * (firsts - run.arrivals),
        "tpot_ms": 1e3 * (lasts - firsts) / np.maximum(counts - 1, 1),
        "e2e_ms": 1e3 * (lasts - run.arrivals),
    }
    gaps = 1e3 * np.concatenate([np.diff(each) for each in times])
    duration = float(lasts.max() - run.start)
    input_tokens = sum(len(request.prompt_token_ids) for request in run.requests)
    output_tokens = int(counts.sum())
    metrics = {
        "num_requests": len(times),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "duration_s": duration,
        "output_tokens_per_s": output_tokens / duration,
        "total_tokens_per_s": (input_tokens + output_tokens) / duration,
        "requests_per_s": len(times) / duration,
        "ttft_ms": _summary(latencies["ttft_ms"]),
        "tpot_ms": _summary(latencies["tpot_ms"][counts > 1]),
        "itl_ms": _summary(gaps[gaps > 0]),  # Tokens that one step accepts together come as one chunk.
        "e2e_ms": _summary(latencies["e2e_ms"]),
        "cache_hit_rate": sum(request.cached_tokens for request in run.requests) / input_tokens,
        "accepted_tokens_per_step": len(gaps) / np.count_nonzero(gaps) if gaps.any() else None,
    }
    if limits := goodput.model_dump(exclude_none=True):
        good = np.all([latencies[name] <= limit for name, limit in limits.items()], axis=0)
        metrics["goodput_per_s"] = int(good.sum()) / duration
        metrics["good_request_share"] = float(good.mean())
    return metrics


def _summary(values: np.ndarray) -> dict[str, float | None]:
    if not len(values):
        return dict.fromkeys(STATISTICS)
    percentiles = np.percentile(values, [50, 90, 99, 0, 25, 75, 95, 100]).tolist()
    return dict(zip(STATISTICS, [float(values.mean()), *percentiles], strict=True))


def combine(repeats: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of each metric over the repeats, and under `spread` how far they lay apart."""
    combined = {**_mean(repeats), "repeat": len(repeats)}
    if len(repeats) > 1:
        flat = [flatten(metrics) for metrics in repeats]
        series = {name: [each[name] for each in flat] for name in flat[0]}
        combined["spread"] = {
            name: {"stdev": statistics.stdev(values), "min": min(values), "max": max(values)}
            for name, values in series.items()
            if all(isinstance(value, float) for value in values)
        }
    return combined


def _mean(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {name: _mean([each[name] for each in values]) for name in values[0]}
    known = [value for value in values if value is not None]
    return values[0] if len(set(values)) == 1 else statistics.fmean(known)
