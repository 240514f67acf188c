"""The decoder: the residual stream, and the norms and collectives around each layer's two blocks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from llmctl.runtime.models.blocks.base import Block, Mixer
from llmctl.runtime.models.ops import Norm, Ops, Value
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear


@dataclass(frozen=True, eq=False)
class Branch:
    """As `BranchSpec` describes it."""

    block: Block
    norm: Norm
    output_norms: tuple[Norm, Norm]


@dataclass(frozen=True, eq=False)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Block
    mixer_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    extras: tuple[Plugin, ...] = ()
    """Run in turn on the feed-forward's output."""
    branch: Branch | None = None


@dataclass(frozen=True, eq=False)
class Model:
    num_layers: int
    embedding: torch.Tensor
    layers: Iterable[Layer]
    final_norm: Norm
    head: Linear
    embedding_gain: Plugin | None = None
    all_reduce: Plugin | None = None
    """Sums the ranks' embeddings, and their outputs of each block."""
    logit_cap: float = 0.0


def decode(ops: Ops[Value], model: Model) -> Value:
    """The logits of the step's sampled rows."""
    return logits_of(ops, model, *run_layers(ops, model, embed(ops, model)))


def embed(ops: Ops[Value], model: Model) -> Value:
    return _through(ops, ops.embed(model.embedding), model.all_reduce, model.embedding_gain)


def run_layers(
    ops: Ops[Value], model: Model, residual: Value, *, every_row: bool = False
) -> tuple[Value | None, Value]:
    """The last block's output and the stream, for the sampled rows or for every row."""
    x = None
    for depth, layer in enumerate(model.layers, start=1):
        x, residual = ops.add_norm(x, residual, layer.mixer_norm, layer.mixer.input_scale)
        x = layer.mixer.forward(ops, x)
        if depth == model.num_layers and not every_row:  # The last mixer has stored what the others need.
            x, residual = ops.sampled(x), ops.sampled(residual)
        x = _finished(ops, layer.mixer.project(ops, x), model, layer.mixer_output_norm)
        x, residual = _feed_forward(ops, x, residual, model, layer)
        x = _through(ops, x, *layer.extras)
    return x, residual


def logits_of(ops: Ops[Value], model: Model, x: Value | None, residual: Value) -> Value:
    x, _ = ops.add_norm(x, residual, model.final_norm, model.head.input_scale)
    logits = ops.linear(x, model.head)
    return ops.soft_cap(logits, model.logit_cap) if model.logit_cap else logits


def _feed_forward(
    ops: Ops[Value], x: Value, residual: Value, model: Model, layer: Layer
) -> tuple[Value, Value]:
    """From the mixer's output and the stream, to the feed-forward's output and the stream."""
    x, residual = ops.add_norm(x, residual, layer.feed_forward_norm, layer.feed_forward.input_scale)
    x, branch, last_norm = layer.feed_forward.forward(ops, x), layer.branch, layer.feed_forward_output_norm
    if branch is None:
        return _finished(ops, x, model, last_norm), residual
    assert last_norm
    x = _finished(ops, x, model, branch.output_norms[0])
    y, residual = ops.add_norm(None, residual, branch.norm, branch.block.input_scale)
    y = _finished(ops, branch.block.forward(ops, y), model, branch.output_norms[1])
    return ops.add_norm(y, x, last_norm, None)[0], residual


def _through(ops: Ops[Value], x: Value, *plugins: Plugin | None) -> Value:
    for plugin in filter(None, plugins):
        x = ops.plugin(plugin, x)
    return x


def _finished(ops: Ops[Value], x: Value, model: Model, norm: Norm | None) -> Value:
    """A block's output, ready to join the residual stream."""
    x = _through(ops, x, model.all_reduce)
    return ops.add_norm(None, x, norm, None)[0] if norm else x
