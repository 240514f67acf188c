"""The adapters on the device."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch

from llmctl.runtime.kernels.lora_args import MAX_PARTS, SPLIT_ROWS
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.lora.layout import offsets, row_length
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.adapter_pages import max_columns


def rank_bytes(setup: Setup) -> int:
    """What one rank of one adapter takes of the pool."""
    return sum(map(row_length, setup.checkpoint.config.layers)) * setup.dtype.itemsize


class AdapterPool:
    """For each layer, a row for each rank of each adapter. B is stored transposed and scaled."""

    def __init__(self, setup: Setup, num_ranks: int) -> None:
        self._checkpoint, dtype, device = setup.checkpoint, setup.dtype, setup.device
        by_length = defaultdict(list)
        for index, layer in enumerate(setup.checkpoint.config.layers):
            by_length[row_length(layer)].append(index)
        # Layers whose rows are equally long share a tensor, which one copy fills.
        self._groups = [
            (layers, torch.empty((len(layers), 1 + num_ranks, length), dtype=dtype, device=device))
            for length, layers in by_length.items()
        ]
        size = max(setup.limits.max_num_tokens, SPLIT_ROWS) * MAX_PARTS * max_columns(setup.options)
        self.state = {"adapter_workspace": torch.empty(size, dtype=dtype, device=device)}
        for layers, pool in self._groups:
            pool[:, 0] = 0
            self.state |= {f"adapters.{layer}": rows for layer, rows in zip(layers, pool, strict=True)}

    def load(self, adapter: Adapter, rows: np.ndarray) -> None:
        """Copy this rank's share of an adapter, on the current stream."""
        for layers, pool in self._groups:
            shape = (len(layers), adapter.rank, pool.shape[2])
            packed = torch.zeros(shape, dtype=pool.dtype, pin_memory=pool.is_cuda)
            for layer, out in zip(layers, packed, strict=True):
                self._pack(adapter, layer, out)
            places, packed = (
                each.to(pool.device, non_blocking=True) for each in (torch.tensor(rows), packed)
            )
            pool.index_copy_(1, places, packed)

    def _pack(self, adapter: Adapter, layer: int, out: torch.Tensor) -> None:
        spec = self._checkpoint.config.layers[layer]
        for key, start in offsets(spec).items():
            gemm, parts = spec.gemms[key], self._checkpoint.parts(layer, key)
            matrices, depth = list(gemm.widths), gemm.depth
            b_starts = accumulate((each.width for each in gemm.projections), initial=len(matrices) * depth)
            for (name, width), part, at in zip(gemm.projections, parts, b_starts, strict=False):
                if part.name in adapter.factors:
                    a, b, scaling = adapter.factors[part.name]
                    own = out[: len(a), start:]
                    own[:, matrices.index(name) * depth :][:, :depth] = a[:, part.columns]
                    own[:, at : at + width] = b[part.rows].float().T * scaling
