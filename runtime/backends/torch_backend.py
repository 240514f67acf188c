"""The `torch` back end."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from llmctl.runtime.backends.base import Setup
from llmctl.runtime.backends.compiled_ops import compile_ops
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.fp8 import FP8, widen
from llmctl.runtime.lora.pool import adaptable
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.linear import Linear
from llmctl.runtime.models.weights import Layer, WeightReader


class TorchBackend:
    name = "torch"
    takes_adapters = True

    def __init__(self, setup: Setup) -> None:
        model = WeightReader(setup.checkpoint, setup.dtype, setup.device).model()
        if setup.device.type == "cuda":
            from llmctl.runtime.backends.gpu_ops import GpuOps

            self._ops: PlainOps = GpuOps(setup.dtype, setup.device)
            layers = list(model.layers)
        else:
            self._ops = PlainOps(setup.dtype)
            layers = [_widened(layer) for layer in model.layers]
        if setup.options.torch_compile:
            compile_ops(self._ops, setup.device)
        self._model = replace(model, layers=layers)
        self._adapted = replace(model, layers=list(adaptable(self._model, setup.checkpoint.config).layers))
        weights = {model.embedding, model.head.weight}
        weights.update(linear.weight for layer in layers for linear in _linears(layer).values())
        self.weight_bytes = sum(weight.nbytes for weight in weights)

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        self._ops.state = state
        try:
            return decode(self._ops, self._adapted if "owners" in state else self._model)
        finally:
            self._ops.state = {}


def _linears(layer: Layer) -> dict[str, Linear]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, Linear)}


def _widened(layer: Layer) -> Layer:
    """A CPU has no FP8 product, so it holds the same values in float32."""
    changes: dict = {
        name: replace(linear, weight=widen(linear.weight))
        for name, linear in _linears(layer).items()
        if linear.weight.dtype == FP8
    }
    return replace(layer, **changes)
