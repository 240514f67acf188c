"""The adapters on the device: how many fit, how they are laid out, and the plugins that read them."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import Layer, Model
from llmctl.runtime.plugins.lora import MAX_PARTS, SPLIT_ROWS, Lora
from llmctl.runtime.scheduler.adapter_pages import max_columns


def _offsets(config: ModelConfig) -> list[int]:
    """Where each product starts in a row, then the row's length. It holds its parts' A, then their B."""
    sizes = (len(parts) * depth + sum(parts.values()) for depth, parts in config.products.values())
    return list(accumulate(sizes, initial=0))


def adaptable(model: Model, config: ModelConfig) -> Model:
    """The model with the plugin after each product of its layers, which can be iterated once."""
    return replace(model, layers=(_with_plugins(layer, config) for layer in model.layers))


def _with_plugins(layer: Layer, config: ModelConfig) -> Layer:
    plugins, index = {}, layer.attention.layer
    for (name, (_, parts)), offset in zip(config.products.items(), _offsets(config), strict=False):
        linear, (first, second, *_) = getattr(layer, name), (*parts.values(), 0)
        scales = [(linear.input_scale or 1.0) / gain for gain in linear.gains] * MAX_PARTS
        sampled = int(index == config.num_layers - 1 and name != "qkv")
        plugins[name] = Lora(index, offset, first, second, scales[0], scales[1], scales[2], sampled)
    return replace(layer, adapters=plugins)


def rank_bytes(setup: Setup) -> int:
    """What one rank of one adapter takes of the pool."""
    config = setup.checkpoint.config
    return config.num_layers * _offsets(config)[-1] * setup.dtype.itemsize


class AdapterPool:
    """For each layer, a row for each rank of each adapter. B is stored transposed and scaled."""

    def __init__(self, setup: Setup, num_ranks: int) -> None:
        self._checkpoint, config = setup.checkpoint, setup.checkpoint.config
        like = {"dtype": setup.dtype, "device": setup.device}
        self._rows = torch.empty((config.num_layers, 1 + num_ranks, _offsets(config)[-1]), **like)  # type: ignore[call-overload]
        self._rows[:, 0] = 0
        self.state = {f"adapters.{layer}": rows for layer, rows in enumerate(self._rows)}
        size = max(setup.limits.max_num_tokens, SPLIT_ROWS) * MAX_PARTS * max_columns(setup.options)
        self.state["adapter_workspace"] = self._rows.new_empty(size)

    def load(self, adapter: Adapter, rows: np.ndarray) -> None:
        """Copy this rank's share of an adapter, on the current stream."""
        layers, _, length = self._rows.shape
        packed = torch.zeros(
            (layers, adapter.rank, length), dtype=self._rows.dtype, pin_memory=self._rows.is_cuda
        )
        for layer in range(layers):
            self._pack(adapter, layer, packed[layer])
        places, packed = (
            each.to(self._rows.device, non_blocking=True) for each in (torch.tensor(rows), packed)
        )
        self._rows.index_copy_(1, places, packed)

    def _pack(self, adapter: Adapter, layer: int, out: torch.Tensor) -> None:
        config = self._checkpoint.config
        for (name, (depth, widths)), start in zip(config.products.items(), _offsets(config), strict=False):
            b_starts = accumulate(widths.values(), initial=start + len(widths) * depth)
            for index, (part, at) in enumerate(
                zip(self._checkpoint.parts(layer, name), b_starts, strict=False)
            ):
                if part.name in adapter.factors:
                    a, b, scaling = adapter.factors[part.name]
                    a, b = a[:, part.columns], b[part.rows].float().T * scaling
                    out[: len(a), start + index * depth :][:, :depth] = a
                    out[: len(a), at : at + b.shape[1]] = b
