"""What the gated delta net's kernels take. Importing this does not import Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

L2_EPS = 1e-6
"""Added to the squared length of queries and keys. The architecture fixes it."""


class DeltaNetState(NamedTuple):
    """What a delta net reads besides its first input. `RecurrentState` describes the slots and tables."""

    gates: torch.Tensor
    """`[tokens, 2 * value_heads]`: the outputs of `in_proj_b`, then of `in_proj_a`."""
    conv_state: torch.Tensor
    """`[slots, conv_width, channels]`: a ring of the convolution's last inputs, indexed by position.

    It has one entry more than a token reads, so that a decode never overwrites what other heads still need.
    """
    delta_state: torch.Tensor
    """`[slots, value_heads, key_dim, value_dim]`, float32."""
    decodes: torch.Tensor
    chunks: torch.Tensor
    conv_weight: torch.Tensor
    """`[conv_width, channels]`, float32. The last row weighs the token itself."""
    decay_weight: torch.Tensor
    """`[2, value_heads]`, float32: `exp(A_log)`, then `dt_bias`."""
    norm_weight: torch.Tensor
    """`[value_dim]`, float32."""
    positions: torch.Tensor


@dataclass(frozen=True)
class DeltaNetParams:
    """Stored plans hold these fields by name, so only add to them, with defaults."""

    num_key_heads: int
    num_value_heads: int
    """A multiple of `num_key_heads`: neighbouring value heads share their queries and keys."""
    key_dim: int
    value_dim: int
    conv_width: int
    norm_eps: float
    qkv_gain: float = 1.0
    """Like the next three, the factor that this part of the input has yet to be multiplied by."""
    z_gain: float = 1.0
    b_gain: float = 1.0
    a_gain: float = 1.0
    output_scale: float = 0.0
    """Write the output as FP8 multiples of this. Zero keeps the input's type."""

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which go through the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim
