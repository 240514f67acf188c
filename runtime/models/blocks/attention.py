"""Attention: one GEMM for queries, keys and values, the paged attention plugin, and the output's GEMM."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.attention import SINKS, AttentionSpec
from llmctl.runtime.checkpoint.kv_scales import find_kv_scale
from llmctl.runtime.models.blocks.base import Mixer, RopeTables
from llmctl.runtime.models.ops import Ops, Value
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.linear import Linear


@dataclass(frozen=True, eq=False)
class Attention(Mixer):
    qkv: Linear
    attention: PagedAttention
    out: Linear

    @classmethod
    def read(cls, spec: AttentionSpec, reader: LayerReader) -> Self:
        qkv, out = reader.linear("qkv"), reader.linear("out")
        q_gain, k_gain, v_gain = qkv.gains[0], qkv.gains[1], qkv.gains[-1]
        attention = PagedAttention(
            layer=reader.index,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            qk_norm_eps=reader.checkpoint.config.norm_eps if spec.qk_norm else 0.0,
            q_gain=q_gain if spec.qk_norm else q_gain * spec.query_gain,
            k_gain=k_gain,
            v_gain=v_gain,
            k_scale=kv_scale(reader, "k"),
            v_scale=kv_scale(reader, "v"),
            output_scale=out.input_scale or 0.0,
            gate_gain=q_gain if spec.gated else 0.0,
            learned_sinks=int(spec.learned_sinks),
            v_norm=int(spec.v_norm),
            k_as_v=int(spec.k_as_v),
        )
        return cls(qkv, attention, out)

    @classmethod
    def constants(
        cls, spec: AttentionSpec, reader: LayerReader, rope_table: RopeTables
    ) -> dict[str, torch.Tensor]:
        constants = {f"rope.{reader.index}": rope_table(spec.rope)}
        if spec.qk_norm:  # A norm would undo a gain before it, so the queries' gain goes into its weights.
            q, k = (reader.norm_weight(f"self_attn.{kind}_norm", spec.head_dim) for kind in "qk")
            constants[f"qk_norm.{reader.index}"] = torch.stack([q * spec.query_gain, k])
        if spec.learned_sinks:
            shape = reader.checkpoint.whole_config.layers[reader.index].mixer.tensors[SINKS]
            own = reader.share(spec.num_heads, *shape)
            constants[f"sink_logits.{reader.index}"] = reader.tensor(SINKS, shape, (own,)).float()
        return constants

    @property
    def input_scale(self) -> float | None:
        return self.qkv.input_scale

    def forward(self, ops: Ops[Value], x: Value) -> Value:
        return ops.plugin(self.attention, ops.linear(x, self.qkv))

    def project(self, ops: Ops[Value], x: Value) -> Value:
        return ops.linear(x, self.out)


def kv_scale(reader: LayerReader, kind: str) -> float:
    """What an FP8 KV cache's keys (`k`) or values (`v`) are multiples of."""
    checkpoint, name = reader.checkpoint, find_kv_scale(reader.tensors, reader.index, kind)
    if name and checkpoint.kv_cache == "fp8":
        return reader.tensors.scale(name)
    if name and checkpoint.random_seed is None:  # They matter only if a run asks for an FP8 KV cache.
        with suppress(InputError):
            return reader.tensors.scale(name)
    return 1.0
