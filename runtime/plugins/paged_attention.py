"""Paged attention: RoPE, the cache write, and causal attention over the cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from llmctl.runtime.fp8 import FP8, narrow, scaled, widen
from llmctl.runtime.plugins.base import Plugin


class AttentionState(NamedTuple):
    """What attention reads besides its input. Index tensors are int32.

    A step's rows start with its decodes, one row a sequence. Chunks of several rows follow, cut into spans.
    """

    cache: torch.Tensor
    """`[blocks, kv_heads, 2, tokens_per_block, head_dim]`: keys, then values. Written in place."""
    rope: torch.Tensor
    """`[positions, head_dim]`, float32: cosines, then sines."""
    positions: torch.Tensor
    """`[tokens]`: each row's place in its sequence."""
    slots: torch.Tensor
    """`[tokens]`: where each row is cached, as `block * tokens_per_block + offset`."""
    blocks: torch.Tensor
    """The sequences' block tables, one after another."""
    decodes: torch.Tensor
    """`[decodes]`: where each one's table starts in `blocks`."""
    spans: torch.Tensor
    """`[spans, 4]`: first row, number of rows, first row of the span's chunk, start of its table."""
    workspace: torch.Tensor
    """Float32 scratch memory for the kernel."""
    qk_norm: torch.Tensor | None = None
    """`[2, head_dim]`, float32: the weights of the norms of queries and keys."""


@dataclass(frozen=True)
class PagedAttention(Plugin):
    """Takes the fused `[tokens, (heads + 2 * kv_heads) * head_dim]` product. Zero turns a field off."""

    name = "paged_attention"

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0
    qk_norm_eps: float = 0.0
    q_gain: float = 1.0
    k_gain: float = 1.0
    v_gain: float = 1.0
    k_scale: float = 1.0
    """With `v_scale`, what an FP8 cache's entries are multiples of. Other caches ignore both."""
    v_scale: float = 1.0
    output_scale: float = 0.0
    """Write the output as FP8 multiples of this."""

    @property
    def state(self) -> tuple[str, ...]:
        shared = AttentionState._fields[1:-1]
        return f"cache.{self.layer}", *shared, *([f"qk_norm.{self.layer}"] if self.qk_norm_eps else [])

    def output(self, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return self.num_heads * self.head_dim, FP8 if self.output_scale else dtype

    def cache_scales(self, cache: torch.Tensor) -> tuple[float, float]:
        return (self.k_scale, self.v_scale) if cache.dtype == FP8 else (1.0, 1.0)

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.attention import paged_attention

        paged_attention(self, out, x, AttentionState(*state))

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        step = AttentionState(*state)
        q = self._rotate_and_cache(x, step)
        groups = [(slice(len(step.decodes)), step.decodes)] if len(step.decodes) else []
        groups += [
            (slice(span[0], span[0] + span[1]), step.spans[i, 3:])
            for i, span in enumerate(step.spans.tolist())
        ]
        for rows, tables in groups:
            result = self._attend(q[rows], step.positions[rows].view(len(tables), -1), tables, step)
            out[rows] = narrow(result, self.output_scale, out.dtype)

    def _rotate_and_cache(self, x: torch.Tensor, step: AttentionState) -> torch.Tensor:
        """Cache the step's keys and values, and return its queries."""
        heads = x.float().view(len(x), -1, self.head_dim)
        q, k, v = heads.split([self.num_heads, self.num_kv_heads, self.num_kv_heads], dim=1)
        q, k, v = scaled(q, self.q_gain), scaled(k, self.k_gain), scaled(v, self.v_gain)
        if step.qk_norm is not None:
            q = F.rms_norm(q, (self.head_dim,), step.qk_norm[0], self.qk_norm_eps)
            k = F.rms_norm(k, (self.head_dim,), step.qk_norm[1], self.qk_norm_eps)
        cos, sin = step.rope.index_select(0, step.positions).view(len(x), 1, 2, -1).split(1, dim=2)
        signed_sin = torch.cat([-sin, sin], dim=2)

        def rotate(t: torch.Tensor) -> torch.Tensor:
            halves = t.unflatten(2, (2, -1))
            return (halves * cos).addcmul_(halves.flip(2), signed_sin).flatten(2)

        cache, fp8 = step.cache, step.cache.dtype == FP8
        k = narrow(rotate(k), self.k_scale if fp8 else None, cache.dtype)
        v = narrow(v, self.v_scale if fp8 else None, cache.dtype)
        cache[step.slots // cache.shape[3], :, :, step.slots % cache.shape[3]] = torch.stack([k, v], dim=2)
        return rotate(q)

    def _attend(
        self, q: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor, step: AttentionState
    ) -> torch.Tensor:
        """Attention for queries at `[sequences, rows]` positions, whose last column is the latest."""
        (sequences, rows), block_size = positions.shape, step.cache.shape[3]
        keys = torch.arange(int(positions.max()) + 1, device=q.device)
        distance = positions[:, None, :, None] - keys
        visible = (distance >= 0) & (distance < self.window) if self.window else distance >= 0

        # Shorter sequences repeat their last key, which the mask hides.
        places = torch.minimum(keys, positions[:, -1:])
        planes = torch.arange(0, 2 * self.num_kv_heads * block_size, block_size, device=q.device)
        block = step.blocks[tables[:, None] + places // block_size].long()
        entries = (block * (len(planes) * block_size) + places % block_size)[:, None] + planes[:, None]
        gathered = widen(step.cache.view(-1, self.head_dim).index_select(0, entries.flatten()))
        k, v = gathered.view(sequences, self.num_kv_heads, 2, -1, self.head_dim).unbind(2)

        k_scale, v_scale = self.cache_scales(step.cache)
        scale = k_scale * self.head_dim**-0.5
        if rows == 1:  # A KV head's query heads become its rows, so that it is read once.
            q = q.view(sequences, self.num_kv_heads, -1, self.head_dim)
            result = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)
        else:
            q = q.view(sequences, rows, -1, self.head_dim).transpose(1, 2)
            result = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True).transpose(
                1, 2
            )
        return scaled(result.reshape(sequences * rows, -1), v_scale)
