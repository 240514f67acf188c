"""The `torch` back end."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from llmctl.runtime.backends.compiled_ops import compile_ops
from llmctl.runtime.backends.gemm_order import gemm_order, successors
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.lora.ops import with_adapters
from llmctl.runtime.models.decoder import Model, decode, embed, logits_of, run_layers
from llmctl.runtime.models.ops import Ops
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader
from llmctl.runtime.weights.linear import Linear

HIDDEN = "hidden"
"""If a step's state has this tensor, it gets every row's last hidden state, after the final norm."""


def ops_for(setup: Setup) -> PlainOps:
    if setup.device.type != "cuda":
        return PlainOps(setup.dtype)
    from llmctl.runtime.backends.gpu_ops import GpuOps

    return GpuOps(setup.dtype, setup.device)


class TorchBackend:
    name = "torch"
    takes_adapters = True

    def __init__(self, setup: Setup) -> None:
        on_gpu, weights = setup.device.type == "cuda", set[torch.Tensor]()

        def prepare(linear: Linear) -> Linear:
            linear = linear if on_gpu else linear.for_cpu()
            weights.update(linear.tensors)
            return linear

        reader = WeightReader(setup.checkpoint, setup.dtype, setup.device, prepare)
        model, self._plugin_weights = self._read(reader), reader.plugin_weights()
        self.model = replace(model, layers=list(model.layers))
        self.weight_bytes = sum(
            weight.nbytes for weight in {model.embedding, *weights, *self._plugin_weights.values()}
        )
        self._ops = ops_for(setup)
        self._ops.expect(successors(gemm_order(self.model)))
        self._unadapted: Ops[torch.Tensor] = self._ops
        if setup.options.torch_compile:
            compile_ops(self._ops, setup.device)
        elif on_gpu:
            from llmctl.runtime.backends.deferred_sums import with_deferred_sums

            self._unadapted = with_deferred_sums(self._ops, model.head)
        self._adapted = with_adapters(self._ops, setup.checkpoint.config)

    def with_layers_of(self, other: "TorchBackend", indices: Collection[int]) -> "TorchBackend":
        """A back end that runs these layers with the weights of another precision. Nothing is copied."""
        mixed, pairs = copy.copy(self), zip(self.model.layers, other.model.layers, strict=True)
        mixed.model = replace(self.model, layers=[pair[at in indices] for at, pair in enumerate(pairs)])
        theirs = other._plugin_weights.items()  # Named `PLUGIN.LAYER.…`.
        mixed._plugin_weights = self._plugin_weights | {
            name: weight for name, weight in theirs if int(name.split(".")[1]) in indices
        }
        return mixed

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        ops = self._adapted if "owners" in state else self._unadapted
        with self._reading(state):
            return (
                self._with_hidden(ops, embed(ops, self.model)) if HIDDEN in state else decode(ops, self.model)
            )

    def _read(self, reader: WeightReader) -> Model:
        return reader.model()

    @contextmanager
    def _reading(self, state: Mapping[str, torch.Tensor]) -> Iterator[None]:
        self._ops.state = {**state, **self._plugin_weights}
        try:
            yield
        finally:
            self._ops.state = {}

    def _with_hidden(self, ops: Ops[torch.Tensor], residual: torch.Tensor) -> torch.Tensor:
        x, residual = run_layers(ops, self.model, residual, every_row=True)
        assert x is not None
        sampled = ops.sampled(x), ops.sampled(residual)
        self._ops.state[HIDDEN][: len(x)] = ops.add_norm(x, residual, self.model.final_norm, None)[0]
        return logits_of(ops, self.model, *sampled)
