"""Which layers lose most by being quantized, found by running a model that takes layers from two."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from llmctl.bench.accuracy import encode_texts, log_probs
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.inproc_client import InprocClient

TEXTS = {"cpu": 2, "cuda": 8}
TOKENS = 256


def layer_costs(quantized: InprocClient, reference: InprocClient, texts: Sequence[str]) -> list[float]:
    """For each layer, the KL divergence in nats a token that the reference suffers if only it is quantized.

    Among quantized layers, one's own share would drown in the others' rounding.
    """
    room = min(TOKENS, *(each.setup.limits.max_seq_len - 1 for each in (quantized, reference)))
    prompts = encode_texts(reference, texts, room)[: TEXTS[reference.setup.device.type]]
    costs = [0.0] * reference.setup.checkpoint.config.num_layers
    for prompt in prompts:
        exact, _ = log_probs(reference, prompt)
        for layer in range(len(costs)):
            with borrowing_layers(reference, quantized, [layer]):
                rounded, _ = log_probs(reference, prompt)
            costs[layer] += (exact.exp() * (exact - rounded)).sum(dtype=torch.float64).item()
    return [cost / sum(len(prompt) - 1 for prompt in prompts) for cost in costs]


@contextmanager
def borrowing_layers(
    host: InprocClient, lender: InprocClient | None, layers: Sequence[int]
) -> Iterator[None]:
    """Meanwhile `host` runs these layers with the lender's weights. It must have no CUDA graphs."""
    if not (layers and lender):
        yield
        return
    runner, theirs = host.executor.runner, lender.executor.runner.backend
    own = runner.backend
    assert isinstance(own, TorchBackend)
    assert isinstance(theirs, TorchBackend)
    runner.backend = own.with_layers_of(theirs, layers)
    try:
        yield
    finally:
        runner.backend = own
