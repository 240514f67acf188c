"""The decoder, written once. A back end supplies the operations, and with them the type of a value."""

from typing import Protocol, TypeVar

import torch

from llmctl.runtime.models.weights import Layer, Model, Norm
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """Operations on packed `[tokens, width]` values.

    An operation that feeds a product is given that product's `input_scale` as `scale`. If there is one it
    returns FP8, so that quantizing never costs a pass of its own.
    """

    def embed(self, table: torch.Tensor) -> Value:
        """The rows of `table` that the step's `token_ids` name."""

    def add_norm(
        self, x: Value | None, residual: Value, norm: Norm, scale: float | None
    ) -> tuple[Value, Value]:
        """The RMS norm of `x + residual`, and that sum. `residual` may be overwritten."""

    def linear(self, x: Value, linear: Linear) -> Value:
        """The product, without its gains."""

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        """`activation(gate) * up` of the product's two halves, each times its gain."""

    def plugin(self, plugin: Plugin, x: Value) -> Value: ...

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        """The product, to which a plugin that also reads `x` has added."""

    def adapted_gated_linear(
        self, x: Value, gate_up: Linear, adapters: Plugin, scale: float | None
    ) -> Value: ...

    def sampled(self, x: Value) -> Value:
        """The rows that the step's `sample_rows` name."""


def decode(ops: Ops[Value], model: Model) -> Value:
    """The logits of the step's sampled rows."""
    x, residual = None, ops.embed(model.embedding)
    if model.all_reduce:
        residual = ops.plugin(model.all_reduce, residual)
    for depth, layer in enumerate(model.layers, start=1):
        x, residual = ops.add_norm(x, residual, layer.attention_norm, layer.qkv.input_scale)
        x = ops.plugin(layer.attention, _product(ops, x, layer, "qkv"))
        if depth == model.num_layers:  # With the last keys and values cached, the other rows are done.
            x, residual = ops.sampled(x), ops.sampled(residual)
        x = _finished(ops, _product(ops, x, layer, "out"), layer, layer.out_norm)
        x, residual = ops.add_norm(x, residual, layer.mlp_norm, layer.gate_up.input_scale)
        if layer.adapters:
            x = ops.adapted_gated_linear(x, layer.gate_up, layer.adapters["gate_up"], layer.down.input_scale)
        else:
            x = ops.gated_linear(x, layer.gate_up, layer.down.input_scale)
        x = _finished(ops, _product(ops, x, layer, "down"), layer, layer.down_norm)
        for plugin in layer.extras:
            x = ops.plugin(plugin, x)
    x, _ = ops.add_norm(x, residual, model.final_norm, model.head.input_scale)
    return ops.linear(x, model.head)


def _product(ops: Ops[Value], x: Value, layer: Layer, name: str) -> Value:
    linear = getattr(layer, name)
    return ops.adapted_linear(x, linear, layer.adapters[name]) if layer.adapters else ops.linear(x, linear)


def _finished(ops: Ops[Value], x: Value, layer: Layer, norm: Norm | None) -> Value:
    """A product's output, ready to join the residual stream."""
    x = ops.plugin(layer.all_reduce, x) if layer.all_reduce else x
    return ops.add_norm(None, x, norm, None)[0] if norm else x
