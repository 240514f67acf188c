"""Plain operations for one step of a model that is never in memory whole."""

import torch

from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.plugins.base import LayerPlugin, Plugin


class StreamingOps(PlainOps):
    """Reads a layer's experts when their turn comes, as `WeightReader.model` does the rest of the layer."""

    def __init__(self, dtype: torch.dtype, reader: WeightReader) -> None:
        super().__init__(dtype)
        self._reader = reader

    def plugin(self, plugin: Plugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if not isinstance(plugin, LayerPlugin) or all(name in self.state for name in plugin.state):
            return super().plugin(plugin, x, *others)
        return self.with_weights(plugin, x, *others)

    def with_weights(self, plugin: LayerPlugin, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return plugin(x, {**self.state, **self._reader.plugin_weights_of(plugin.layer)}, None, others)
