"""The `torch` back end."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from llmctl.runtime.backends.compiled_ops import compile_ops
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.lora.pool import adaptable
from llmctl.runtime.models.decoder import decode
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import Layer, WeightReader
from llmctl.runtime.weights.linear import Linear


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
            layers = [_for_cpu(layer) for layer in model.layers]
            model = replace(model, head=model.head.for_cpu())
        if setup.options.torch_compile:
            compile_ops(self._ops, setup.device)
        self._model = replace(model, layers=layers)
        self._adapted = replace(model, layers=list(adaptable(self._model, setup.checkpoint.config).layers))
        weights = {model.embedding, *model.head.tensors}
        weights.update(*(linear.tensors for layer in layers for linear in _linears(layer).values()))
        self.weight_bytes = sum(weight.nbytes for weight in weights)

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        self._ops.state = state
        try:
            return decode(self._ops, self._adapted if "owners" in state else self._model)
        finally:
            self._ops.state = {}


def _linears(layer: Layer) -> dict[str, Linear]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, Linear)}


def _for_cpu(layer: Layer) -> Layer:
    changes: dict = {name: linear.for_cpu() for name, linear in _linears(layer).items()}
    return replace(layer, **changes)
