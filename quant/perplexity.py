"""Perplexity of a few samples, under a `transformers` model and under llmctl's runtime."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.start import start_executor
from llmctl.runtime.scheduler.request import SamplingParams


@torch.no_grad()
def model_perplexity(model: Any, samples: Sequence[Sequence[int]]) -> float:
    loss = 0.0
    for sample in samples:
        ids = torch.tensor([sample], device=model.device)
        loss += model(ids, labels=ids, use_cache=False).loss.item() * (len(sample) - 1)
    return _perplexity(loss, samples)


def runtime_perplexity(
    checkpoint: Checkpoint, samples: Sequence[Sequence[int]], device: torch.device
) -> float:
    """On the `torch` back end. A sample must be shorter than the model's context."""
    recipe = Recipe.from_dict(
        {
            "model": str(checkpoint.folder),
            "build": {"max_batch_size": 4, "max_num_tokens": 1024, "max_seq_len": max(map(len, samples)) + 1},
            "runtime": {"use_cuda_graph": False},
        }
    )
    params = SamplingParams(max_tokens=1, prompt_logprobs=True, detokenize=False)
    with closing(start_executor(checkpoint, recipe, device=device)) as executor:
        requests = [executor.submit(sample, params) for sample in samples]
        while executor.has_work:
            executor.step()
    return _perplexity(-sum(sum(request.prompt_logprobs or ()) for request in requests), samples)


def _perplexity(loss: float, samples: Sequence[Sequence[int]]) -> float:
    mean = loss / sum(len(sample) - 1 for sample in samples)
    return math.exp(mean if mean < 700 else 700)  # Finite even for NaN, so that JSON can hold it.
