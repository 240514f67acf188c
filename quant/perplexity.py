"""Perplexity of a few samples, under a `transformers` model and under llmctl's runtime."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F

from llmctl.quant.memory import shrinking
from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.device import resolve_dtype
from llmctl.runtime.backends.streaming_ops import StreamingOps
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.scheduler.params import SamplingParams

TOKENS_A_STEP = 1024
FEWEST_TOKENS = 16


@torch.no_grad()
def model_perplexity(model: Any, samples: Sequence[Sequence[int]]) -> float:
    """A sample's logits can take more memory than all else, so they may be computed a few rows at a time."""

    def total_loss(rows: int) -> float:
        loss = 0.0
        for sample in samples:
            ids = torch.tensor(sample, device=model.device)
            for places in torch.arange(len(sample) - 1, device=model.device).split(rows):
                logits = model(ids[None], use_cache=False, logits_to_keep=places).logits[0]
                loss += F.cross_entropy(logits.float(), ids[places + 1], reduction="sum").item()
        return loss

    return _perplexity(shrinking(max(map(len, samples)), total_loss, least=FEWEST_TOKENS), samples)


def runtime_perplexity(
    checkpoint: Checkpoint, samples: Sequence[Sequence[int]], device: torch.device
) -> float:
    """On the `torch` back end. A sample must be shorter than the model's context."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=True, detokenize=False)

    def total_loss(tokens: int) -> float:
        limits = {"max_batch_size": 4, "max_num_tokens": tokens, "max_seq_len": max(map(len, samples)) + 1}
        recipe = Recipe.from_dict(
            {"model": str(checkpoint.folder), "build": limits, "runtime": {"use_cuda_graph": False}}
        )
        with closing(start_executor(checkpoint, recipe, device=device)) as executor:
            requests = [executor.submit(sample, params) for sample in samples]
            while executor.has_work:
                executor.step()
        return -sum(sum(request.prompt_logprobs or ()) for request in requests)

    return _perplexity(shrinking(TOKENS_A_STEP, total_loss, least=FEWEST_TOKENS), samples)


def streamed_perplexity(
    checkpoint: Checkpoint, samples: Sequence[Sequence[int]], device: torch.device
) -> float:
    """`runtime_perplexity` for a checkpoint that may not fit the device, which holds one layer at a time."""
    dtype, longest = resolve_dtype("auto", checkpoint.config, device.type == "cuda"), max(map(len, samples))

    def loss_of(batch: Sequence[Sequence[int]]) -> float:
        build = {"max_batch_size": len(batch), "max_num_tokens": len(batch) * longest, "max_seq_len": longest}
        limits = Limits.resolve(checkpoint.config, BuildConfig.from_dict(build))
        reader = WeightReader(checkpoint, dtype, device, mapped=True)
        ops = StreamingOps(dtype, reader)
        ops.state = prompt_state(probe_setup(checkpoint, device, dtype, limits), batch)
        logits = decode(ops, reader.model()).split([len(sample) for sample in batch])
        return sum(
            F.cross_entropy(
                rows[:-1].float(), torch.tensor(sample[1:], device=device), reduction="sum"
            ).item()
            for rows, sample in zip(logits, batch, strict=True)
        )

    def total_loss(size: int) -> float:
        return sum(loss_of(samples[start : start + size]) for start in range(0, len(samples), size))

    return _perplexity(shrinking(len(samples), total_loss), samples)


def _perplexity(loss: float, samples: Sequence[Sequence[int]]) -> float:
    mean = loss / sum(len(sample) - 1 for sample in samples)
    return math.exp(mean if mean < 700 else 700)  # Finite even for NaN, so that JSON can hold it.
