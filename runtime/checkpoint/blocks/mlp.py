"""The gated MLP: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import BlockSpec, Gemm, Projection
from llmctl.runtime.checkpoint.keys import Config, size

IS_GELU = {
    **dict.fromkeys(("silu", "swish"), False),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), True
    ),
}
"""The two activations that the kernels have, by all their names in `transformers`."""


def is_gelu(config: Config, key: str = "hidden_act") -> bool:
    name = config.get(key, "silu")
    if name not in IS_GELU:
        raise InputError(f"{key}: the activation {name!r} is not supported, only {', '.join(IS_GELU)}")
    return IS_GELU[name]


@dataclass(frozen=True)
class MlpSpec(BlockSpec):
    hidden_size: int
    intermediate_size: int
    gelu: bool = False
    """The activation is GELU's tanh form, not SiLU."""
    bias: bool = False
    module: str = "mlp"

    @classmethod
    def from_config(cls, config: Config, activation_key: str = "hidden_act", **fields: Any) -> Self:
        widths = size(config, "hidden_size"), size(config, "intermediate_size")
        return cls(*widths, is_gelu(config, activation_key), **fields)

    @property
    def gemms(self) -> dict[str, Gemm]:
        hidden, inner = self.hidden_size, self.intermediate_size
        gate, up, down = (f"{self.module}.{name}_proj" for name in ("gate", "up", "down"))
        return {
            "gate_up": Gemm(hidden, (Projection(gate, inner), Projection(up, inner)), self.bias),
            "down": Gemm(inner, (Projection(down, hidden),), self.bias),
        }

    @property
    def activation_width(self) -> int:
        return 4 * (self.intermediate_size + self.hidden_size)

    def algo_problem(self, algo: str) -> str | None:
        return "mxfp4 is supported only for gpt-oss's experts" if algo == "mxfp4" else None

    def split_problem(self, ranks: int) -> str | None:
        if self.intermediate_size % ranks:
            return f"does not divide the model's intermediate size of {self.intermediate_size}"
        return None

    def split(self, ranks: int) -> Self:
        return replace(self, intermediate_size=self.intermediate_size // ranks)
