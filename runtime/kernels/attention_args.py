"""What the attention kernels take. Imports no Triton, so that the plain reference can take the same."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from llmctl.runtime.weights.fp8 import FP8

ARRIVALS = 1024
"""The workspace ends in so many counters, which are zero between kernels."""


class AttentionState(NamedTuple):
    """What attention reads besides its input. Index tensors are int32.

    A step's rows start with its decodes, one row a sequence. Chunks of several rows follow, cut into spans.
    """

    cache: torch.Tensor
    """`[blocks, kv_heads, 2, tokens_per_block, head_dim]`: keys, then values. Written in place."""
    window: torch.Tensor
    """On the host: how many tokens back a token sees (0 is all), and how many first tokens it sees too."""
    rope: torch.Tensor
    """`[positions, rotated]`, float32: cosines, then sines. They turn a head's first `rotated` values."""
    slots: torch.Tensor
    """`[tokens]`: where each row is cached, as `block * tokens_per_block + offset`."""
    decodes: torch.Tensor
    """`[decodes]`: where each one's table starts in `blocks`."""
    spans: torch.Tensor
    """`[spans, 4]`: first row, number of rows, first row of the span's chunk, start of its table."""
    positions: torch.Tensor
    """`[tokens]`: each row's place in its sequence."""
    trees: torch.Tensor
    """`[tokens, 2]`, or empty: a row does not see its chunk's rows from the first number up to the second."""
    blocks: torch.Tensor
    """The sequences' block tables, one after another."""
    workspace: torch.Tensor
    """Float32 scratch memory for the kernel, except for its last `ARRIVALS` words."""
    qk_norm: torch.Tensor | None = None
    """`[2, head_dim]`, float32: the weights of the norms of queries and keys."""
    sink_logits: torch.Tensor | None = None
    """`[heads]`, float32: a score that joins each head's softmax, and has no value."""


@dataclass(frozen=True)
class AttentionParams:
    """Zero turns a field off. Stored plans hold these fields by name, so only add to them, with defaults."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qk_norm_eps: float = 0.0
    q_gain: float = 1.0
    k_gain: float = 1.0
    v_gain: float = 1.0
    k_scale: float = 1.0
    """With `v_scale`, what an FP8 KV cache's entries are multiples of. Other types ignore both."""
    v_scale: float = 1.0
    output_scale: float = 0.0
    """Write the output as FP8 multiples of this."""
    gate_gain: float = 0.0
    """Each head's query is followed by a gate. The head's output is multiplied by `sigmoid(gate * this)`."""
    learned_sinks: int = 0
    """Whether the step has `sink_logits`."""
    v_norm: int = 0
    """Whether values pass an RMS norm with `qk_norm_eps`, and no weights."""
    k_as_v: int = 0
    """Whether the input ends with the keys, which also serve as the values."""

    @property
    def query_width(self) -> int:
        """How much of the input each query head takes."""
        return self.head_dim * (2 if self.gate_gain else 1)

    def cache_scales(self, cache: torch.Tensor) -> tuple[float, float]:
        return (self.k_scale, self.v_scale) if cache.dtype == FP8 else (1.0, 1.0)

    def scales(self, cache: torch.Tensor) -> tuple[float, float]:
        """What turns raw scores into base-2 exponents, and raw weighted values into the output."""
        k_scale, v_scale = self.cache_scales(cache)
        return k_scale * math.log2(math.e) / math.sqrt(self.head_dim), v_scale / (self.output_scale or 1)
