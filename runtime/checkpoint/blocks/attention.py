"""Causal attention with grouped queries, RoPE and an optional sliding window."""

from dataclasses import dataclass, replace
from typing import Any, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import Gemm, MixerSpec, Projection
from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.checkpoint.keys import Config, size
from llmctl.runtime.checkpoint.rope import Rope

SINKS = "self_attn.sinks"


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0
    """A token sees this many tokens, itself included. 0 is all of them."""
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    """Whether each head's query and key pass an RMS norm before RoPE."""
    query_gain: float = 1.0
    """Multiplies the scores, on top of the usual `head_dim ** -0.5`."""
    gated: bool = False
    """Whether `q_proj` follows each head's query with a gate, whose sigmoid multiplies that head's output."""
    learned_sinks: bool = False
    """Whether each head has a logit that takes part in its softmax, and has no value."""
    v_norm: bool = False
    """Beside `qk_norm`: whether each head's value passes an RMS norm that has no weights."""
    k_as_v: bool = False
    """Whether there is no `v_proj`, and the values are the keys as they are before their norm and RoPE."""

    @classmethod
    def from_config(cls, config: Config, **fields: Any) -> Self:
        """Read the keys that all families spell alike. `fields` has the rest."""
        hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
        kv_heads = size(config, "num_key_value_heads", heads)
        head_dim = size(config, "head_dim", hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise InputError(f"{heads} heads of size {head_dim} can't share {kv_heads} key-value heads")
        rope = fields.pop("rope", None) or Rope.from_config(config, head_dim)
        return cls(hidden, heads, kv_heads, head_dim, rope, **fields)

    @property
    def gemms(self) -> dict[str, Gemm]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        qkv = (
            Projection("self_attn.q_proj", 2 * queries if self.gated else queries),
            Projection("self_attn.k_proj", keys),
            Projection("self_attn.v_proj", keys),
        )
        return {
            "qkv": Gemm(self.hidden_size, qkv[:2] if self.k_as_v else qkv, self.qkv_bias),
            "out": Gemm(queries, (Projection("self_attn.o_proj", self.hidden_size),), self.out_bias),
        }

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        norms = {f"self_attn.{kind}_norm.weight": (self.head_dim,) for kind in "qk" if self.qk_norm}
        return {**norms, SINKS: (self.num_heads,)} if self.learned_sinks else {**norms}

    @property
    def cache(self) -> PagedKV:
        return PagedKV(self.num_heads, self.num_kv_heads, self.head_dim, self.window)

    @property
    def flops_per_pair(self) -> int:
        return 4 * self.num_heads * self.head_dim

    def split_problem(self, ranks: int) -> str | None:
        if self.num_heads % ranks:
            return f"does not divide the model's {self.num_heads} attention heads"
        if self.num_kv_heads % ranks and ranks % self.num_kv_heads:
            return (
                f"neither divides the model's {self.num_kv_heads} key-value heads nor is a multiple of them"
            )
        return None

    def split(self, ranks: int) -> Self:
        return replace(
            self, num_heads=self.num_heads // ranks, num_kv_heads=max(1, self.num_kv_heads // ranks)
        )
