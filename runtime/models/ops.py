"""The operations that blocks are written in. A back end supplies them, and with them the type of a value."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.linear import Linear

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Norm:
    name: str
    weight: torch.Tensor
    """Float32."""
    eps: float
    sum_gain: float = 1.0
    """Multiplies the residual stream, once the block before has been added to it."""


class Ops(Protocol[Value]):
    """Operations on packed `[tokens, width]` values. Each uses up the values that it takes: see `keep`.

    An operation that feeds a GEMM is given that GEMM's `input_scale` as `scale`. If there is one it returns
    FP8, so that quantizing never costs a pass of its own.
    """

    def embed(self, table: torch.Tensor) -> Value:
        """The rows of `table` that the step's `token_ids` name."""

    def add_norm(
        self, x: Value | None, residual: Value, norm: Norm, scale: float | None
    ) -> tuple[Value, Value]:
        """The RMS norm of `x + residual`, and that sum. `residual` may be overwritten."""

    def to_fp8(self, x: Value, scale: float) -> Value:
        """`x` as FP8 multiples of `scale`. It costs a pass: use it if `x` is also read as it is."""

    def linear(self, x: Value, linear: Linear) -> Value:
        """The GEMM, without its gains."""

    def gated_linear(self, x: Value, gate_up: Linear, scale: float | None) -> Value:
        """`activation(gate) * up` of the GEMM's two halves, each times its gain."""

    def soft_cap(self, x: Value, cap: float) -> Value:
        """`cap * tanh(x / cap)`."""

    def plugin(self, plugin: Plugin, x: Value, *others: Value) -> Value:
        """The plugin may overwrite `x`. It only reads `others`."""

    def sampled(self, x: Value) -> Value:
        """The rows that the step's `sample_rows` name."""

    def keep(self, x: Value) -> Value:
        """`x`, marked to outlive its next use, as in `ops.linear(ops.keep(x), router)`. It copies nothing.

        A plan ends at each plugin, and must by then know which of its values later plans need.
        """


def as_input(ops: Ops[Value], x: Value, linear: Linear) -> Value:
    """An unrounded value, in the form in which this GEMM takes it."""
    return ops.to_fp8(x, linear.input_scale) if linear.input_scale else x


class AdapterOps(Ops[Value], Protocol[Value]):
    """What LoRA needs besides. Blocks never call these: `lora.ops.with_adapters` puts them in."""

    def adapted_linear(self, x: Value, linear: Linear, adapters: Plugin) -> Value:
        """The GEMM, to which a plugin that also reads `x` has added."""

    def adapted_gated_linear(
        self, x: Value, gate_up: Linear, adapters: Plugin, scale: float | None
    ) -> Value: ...
