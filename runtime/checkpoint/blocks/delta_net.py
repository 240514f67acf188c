"""The gated delta net: linear attention whose memory is one matrix for each head, of a fixed size."""

from dataclasses import dataclass, replace
from typing import Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import Gemm, MixerSpec, Projection
from llmctl.runtime.checkpoint.blocks.mlp import is_gelu
from llmctl.runtime.checkpoint.cache_specs import RecurrentState, StateTensor
from llmctl.runtime.checkpoint.keys import Config, size

MODULE = "linear_attn"
LARGEST_HEAD = 128
"""The kernels hold a head's whole state in the registers of one multiprocessor."""


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def from_config(cls, config: Config) -> Self:
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        spec = cls(size(config, "hidden_size"), *(size(config, f"linear_{key}") for key in keys))
        if spec.num_value_heads % spec.num_key_heads:
            raise InputError(
                f"linear_num_value_heads is {spec.num_value_heads}, which is no multiple of the "
                f"{spec.num_key_heads} linear_num_key_heads"
            )
        for key in ("linear_key_head_dim", "linear_value_head_dim"):
            if config[key] > LARGEST_HEAD:
                raise InputError(f"{key} is {config[key]}, but llmctl runs at most {LARGEST_HEAD}")
        if is_gelu(config):
            raise InputError(
                f"hidden_act: a delta net with {config['hidden_act']!r} is not supported, only silu"
            )
        return spec

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, which together are the convolution's channels."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim

    @property
    def gemms(self) -> dict[str, Gemm]:
        """The gates have a GEMM of their own, since quantized checkpoints leave them in 16 bits."""
        hidden, values = self.hidden_size, self.sections[2]
        qkv = (Projection(f"{MODULE}.in_proj_qkv", width) for width in self.sections)
        gates = (Projection(f"{MODULE}.in_proj_{name}", self.num_value_heads) for name in "ba")
        return {
            "gates": Gemm(hidden, tuple(gates)),
            "qkvz": Gemm(hidden, (*qkv, Projection(f"{MODULE}.in_proj_z", values))),
            "out": Gemm(values, (Projection(f"{MODULE}.out_proj", hidden),)),
        }

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{MODULE}.conv1d.weight": (sum(self.sections), 1, self.conv_width),
            f"{MODULE}.A_log": (self.num_value_heads,),
            f"{MODULE}.dt_bias": (self.num_value_heads,),
            f"{MODULE}.norm.weight": (self.value_dim,),
        }

    @property
    def cache(self) -> RecurrentState:
        conv = StateTensor("conv_state", (self.conv_width, sum(self.sections)), None)
        return RecurrentState(
            (conv, StateTensor("delta_state", (self.num_value_heads, self.key_dim, self.value_dim)))
        )

    @property
    def flops_per_token(self) -> int:
        """The state is read with the key, updated, and read with the query."""
        return 6 * self.num_value_heads * self.key_dim * self.value_dim

    @property
    def activation_width(self) -> int:
        """With the kernels' scratch memory: the convolved channels, and two rows of a tile for each head."""
        return super().activation_width + sum(self.sections) + 132 * self.num_value_heads

    def split_problem(self, ranks: int) -> str | None:
        if self.num_key_heads % ranks:
            return f"does not divide the {self.num_key_heads} key heads of the model's delta nets"
        return None

    def split(self, ranks: int) -> Self:
        heads = self.num_key_heads // ranks, self.num_value_heads // ranks
        return replace(self, num_key_heads=heads[0], num_value_heads=heads[1])
