"""A checkpoint's tensors, gathered into the pieces that the decoder is written over."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.shard import ALIGNMENT
from llmctl.runtime.host.team import require_alive
from llmctl.runtime.plugins.all_reduce import AllReduce
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.tensors import open_tensors


@dataclass(frozen=True, eq=False)
class Norm:
    name: str
    weight: torch.Tensor
    """Float32."""
    eps: float


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: PagedAttention
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    out_norm: Norm | None = None
    down_norm: Norm | None = None
    extras: tuple[Plugin, ...] = ()
    adapters: Mapping[str, Plugin] = field(default_factory=dict)
    """By product."""
    all_reduce: Plugin | None = None
    """Sums the ranks' outputs of `out` and of `down`."""


@dataclass(frozen=True, eq=False)
class Model:
    num_layers: int
    embedding: torch.Tensor
    layers: Iterable[Layer]
    final_norm: Norm
    head: Linear
    all_reduce: Plugin | None = None
    """Sums the ranks' embeddings."""


class WeightReader:
    """Reads a checkpoint piece by piece, with unquantized tensors in `dtype`."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self._checkpoint, self._config, self._dtype = checkpoint, checkpoint.config, dtype
        self._tensors = open_tensors(checkpoint, device)
        self._all_reduce = AllReduce() if checkpoint.shard else None

    def model(self) -> Model:
        """The whole model. Its `layers` are read as they are iterated, once."""
        config, embedding = self._config, self.embedding()
        if config.tied_embeddings:
            head = Linear("lm_head", embedding)
        else:
            head = self._linear("lm_head", [self._checkpoint.vocabulary_part("lm_head")], biased=False)
        norm = self._norm("model.norm")
        return Model(config.num_layers, embedding, self._layers(), norm, head, self._all_reduce)

    def embedding(self) -> torch.Tensor:
        """A rank's rows are followed by zeros, which stand for the other ranks' tokens."""
        part = self._checkpoint.vocabulary_part("model.embed_tokens")
        table = self._tensors.read(f"{part.name}.weight", part.shape, (part.rows,)).to(self._dtype)
        if self._checkpoint.shard is None:
            return table
        return torch.cat([table, table.new_zeros((ALIGNMENT - len(table) % ALIGNMENT, table.shape[1]))])

    def constants(self) -> dict[str, torch.Tensor]:
        """The weights that plugins read, by the names in their `state`."""
        constants = {}
        for index in range(self._config.num_layers if self._config.qk_norm else 0):
            names = (f"model.layers.{index}.self_attn.{part}_norm.weight" for part in "qk")
            weights = [self._tensors.read(name, (self._config.head_dim,)) for name in names]
            both = torch.stack(weights).float() + self._config.norm_offset
            both[0] *= self._config.query_gain
            constants[f"qk_norm.{index}"] = both
        return constants

    def _layers(self) -> Iterator[Layer]:
        return map(self._layer, range(self._config.num_layers))

    def _layer(self, index: int) -> Layer:
        if self._checkpoint.shard:
            require_alive()
        config, prefix = self._config, f"model.layers.{index}"
        parts = {name: self._checkpoint.parts(index, name) for name in config.products}
        linears = {
            name: self._linear(f"{prefix}.{name}", parts[name], biased=name in config.biased)
            for name in parts
        }
        q_gain, k_gain, v_gain = linears["qkv"].gains
        attention = PagedAttention(
            layer=index,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            qk_norm_eps=config.norm_eps if config.qk_norm else 0.0,
            q_gain=q_gain,
            k_gain=k_gain,
            v_gain=v_gain,
            k_scale=self._cache_scale(prefix, "k"),
            v_scale=self._cache_scale(prefix, "v"),
            output_scale=linears["out"].input_scale or 0.0,
        )
        linears["gate_up"] = replace(linears["gate_up"], gelu=config.gelu)
        norms = {role: self._norm(f"{prefix}.{name}", role) for role, name in config.norms}
        extras = tuple(plugin for layer, plugin in self._checkpoint.plugins if layer == index)
        pieces: dict[str, Any] = {**norms, **linears}
        return Layer(attention=attention, extras=extras, all_reduce=self._all_reduce, **pieces)

    def _norm(self, name: str, role: str = "final_norm") -> Norm:
        """A model that scales its embeddings is run with the whole residual stream divided by that scale.

        So norms that write to the stream divide their weights by it, and the others their epsilon.
        """
        config = self._config
        weight = self._tensors.read(f"{name}.weight", (config.hidden_size,)).float() + config.norm_offset
        if role in ("out_norm", "down_norm"):
            return Norm(name, weight / config.embedding_scale, config.norm_eps)
        return Norm(name, weight, config.norm_eps / config.embedding_scale**2)

    def _cache_scale(self, layer: str, kind: str) -> float:
        """ModelOpt keeps it with the projection, and compressed-tensors with the attention."""
        names = (f"{layer}.self_attn.{place}{kind}_scale" for place in (f"{kind}_proj.", ""))
        name = next((name for name in names if name in self._tensors), None)
        return self._tensors.scale(name) if name and self._checkpoint.kv_cache == "fp8" else 1.0

    def _linear(self, name: str, parts: list[Part], *, biased: bool) -> Linear:
        return read_linear(self._checkpoint, self._tensors, name, parts, self._dtype, biased=biased)
