"""Measuring one workload on a server."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmctl.bench.metrics import combine, measure
from llmctl.bench.report import Report, report_head
from llmctl.bench.url_client import BodyRefused, UrlClient
from llmctl.bench.workload import Workload
from llmctl.recipes.errors import InputError
from llmctl.runtime.host.progress import progress
from llmctl.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

NOT_MEASURED = ("steps", "peak_batch", "accepted_tokens_per_step", "ceiling", "baseline", "profile")
"""What can't be seen from outside a server."""
_UNKNOWN = ("weights", "quantization", "dtype", "cache_dtype", "device")


def run_url_benchmark(
    client: UrlClient,
    model: str,
    workload: Workload,
    vocab_size: int,
    find_tokenizer: Callable[[], Tokenizer | None] = lambda: None,
) -> Report:
    """Warm up, time the workload and return its report."""
    config, repeats = workload.config, []
    report = {**report_head("bench"), "model": model, "backend": "http", "url": client.url}
    report |= dict.fromkeys(_UNKNOWN, "unknown")
    warm_up = replace(workload.first(1), output_lengths=[min(workload.output_lengths[0], 4)])
    _warm_up(client, model, unseen(warm_up, vocab_size), find_tokenizer)
    logger.info("Timing %d requests to %s", len(workload), client.url)
    with progress("Requests", len(workload) * config.repeat) as advance:
        for _ in range(config.repeat):
            run = client.run(model, unseen(workload, vocab_size), advance)
            metrics: dict[str, Any] = {**measure(run, config.goodput), "accepted_tokens_per_step": None}
            repeats.append(metrics if client.tells_cached_tokens else {**metrics, "cache_hit_rate": None})
    return {**report, **combine(repeats), "workload": workload.describe()}


def _warm_up(
    client: UrlClient, model: str, workload: Workload, find_tokenizer: Callable[[], Tokenizer | None]
) -> None:
    """A server that refuses token ids is sent text from here on."""
    try:
        client.run(model, workload)
    except BodyRefused as refusal:
        if client.tokenizer:
            raise
        if not (tokenizer := find_tokenizer()):
            raise InputError(f"{refusal}; if it takes only text, give a --model with a tokenizer") from None
        client.tokenizer = tokenizer
        client.run(model, workload)
        logger.warning("Sending text, whose tokens may differ a little, since for token ids %.300s", refusal)


def unseen(workload: Workload, vocab_size: int) -> Workload:
    """The workload with prompts that no earlier run has left in a server's prefix cache.

    Every prompt's first two ids are shifted by the same random amounts, so shared prefixes stay shared.
    """
    shifts = [random.SystemRandom().randrange(vocab_size) for _ in range(2)]
    prompts = [
        [(token + shift) % vocab_size for token, shift in zip(prompt, shifts, strict=False)] + prompt[2:]
        for prompt in workload.prompts
    ]
    return replace(workload, prompts=prompts)
