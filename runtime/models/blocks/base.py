"""What a block is. Its spec, in `checkpoint/blocks/`, says all that can be known without torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch

from llmctl.runtime.checkpoint.rope import Rope
from llmctl.runtime.models.ops import Norm, Ops, Value
from llmctl.runtime.models.reader import LayerReader

RopeTables = Callable[[Rope], torch.Tensor]
"""Gives a RoPE's table on the device. Layers with the same RoPE get the same tensor."""


class Block(ABC):
    """A subclass is a frozen dataclass of `Linear`s and plugins. `spec` is always this rank's."""

    @classmethod
    @abstractmethod
    def read(cls, spec: Any, reader: LayerReader) -> Self:
        """Read the weights that `forward` hands to operations. A plan holds its own copy of them."""

    @classmethod
    def constants(cls, spec: Any, reader: LayerReader, rope_table: RopeTables) -> dict[str, torch.Tensor]:
        """The tensors that its plugins name in their `state` and that no step changes, on every back end."""
        return {}

    @classmethod
    def plugin_weights(cls, spec: Any, reader: LayerReader) -> dict[str, torch.Tensor]:
        """Like `constants`, for large tensors. The back end holds these, and counts them as its weights."""
        return {}

    def fitted(self, norm: Norm) -> Norm:
        """The norm before a feed-forward, as it needs it."""
        return norm

    @property
    @abstractmethod
    def input_scale(self) -> float | None:
        """If there is one, `forward` gets its input as FP8 multiples of it."""

    @abstractmethod
    def forward(self, ops: Ops[Value], x: Value) -> Value:
        """From the normed stream to this rank's share of what is added to the stream."""


class Mixer(Block):
    """Runs in two halves, because the last layer drops the rows that don't sample between them.

    `forward` does all that needs every row, and `project` the rest.
    """

    @abstractmethod
    def project(self, ops: Ops[Value], x: Value) -> Value:
        """From the result of `forward` to the block's output, treating each row by itself."""
