"""A rank's back end, which holds a part of the vocabulary, made to look like one that holds all."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from llmctl.runtime.artifact.program import TOKEN_IDS
from llmctl.runtime.backends.base import Backend
from llmctl.runtime.checkpoint.shard import Shard
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.plugins.collective import collective

# torch 2.13 renamed it.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class ShardedBackend:
    def __init__(self, backend: Backend, shard: Shard, device: torch.device) -> None:
        self.name, self.weight_bytes = backend.name, backend.weight_bytes
        self.takes_adapters = backend.takes_adapters
        self._backend, own = backend, shard.tokens(shard.rank)
        self._widths = [part.stop - part.start for part in map(shard.tokens, range(shard.size))]
        self._width = own.stop - own.start
        self._rows = embedding_rows(shard, device)

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        own = self._backend.forward({**state, TOKEN_IDS: self._rows.index_select(0, state[TOKEN_IDS])})
        rows, widest = len(own), max(self._widths)
        if own.shape[1] != widest:  # A tied head has logits for the zeros too, and shares may be unequal.
            own, found = own.new_empty((rows, widest)), own[:, : self._width]
            own[:, : self._width] = found
        parts = own.new_empty((len(self._widths) * rows, widest))
        with collective():
            all_gather(parts, own)
        return torch.cat(
            [part[:, :n] for part, n in zip(parts.split(rows), self._widths, strict=True)], dim=1
        )


def embedding_rows(shard: Shard, device: torch.device) -> torch.Tensor:
    """Other ranks' tokens name the row of zeros after this rank's, so that the sum is the embedding."""
    own = shard.tokens(shard.rank)
    rows = torch.full((shard.whole.vocab_size,), own.stop - own.start, dtype=torch.int32, device=device)
    rows[own] = torch.arange(own.stop - own.start, dtype=torch.int32, device=device)
    return rows


def with_whole_vocabulary(backend: Backend, setup: Setup) -> Backend:
    shard = setup.checkpoint.shard
    return ShardedBackend(backend, shard, setup.device) if shard else backend
