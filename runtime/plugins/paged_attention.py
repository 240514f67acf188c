"""Paged attention: RoPE, the write to the KV cache, and causal attention over it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from llmctl.runtime.kernels.attention_args import AttentionParams, AttentionState
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.fp8 import FP8, narrow, scaled, widen


@dataclass(frozen=True)
class PagedAttention(AttentionParams, LayerPlugin):
    """Takes the fused output of a GEMM: each token's query heads, then its key heads and its value heads."""

    name = "paged_attention"

    @property
    def state(self) -> tuple[str, ...]:
        own = [f"{name}.{self.layer}" for name in ("cache", "window", "rope", "slots", "decodes", "spans")]
        norms = [f"qk_norm.{self.layer}"] if self.qk_norm_eps else []
        sinks = [f"sink_logits.{self.layer}"] if self.learned_sinks else []
        return *own, "positions", "trees", "blocks", "workspace", *norms, *sinks

    def output(self, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return self.num_heads * self.head_dim, FP8 if self.output_scale else dtype

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.attention import paged_attention

        paged_attention(self, out, x, self._step(state))

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        step = self._step(state)
        q, own = self._rotate_and_cache(x, step)

        def write(rows: slice, result: torch.Tensor) -> None:
            if self.gate_gain:
                gates = self._heads(x[rows])[0][..., self.head_dim :].flatten(1)
                result = result * torch.sigmoid(gates * self.gate_gain)
            out[rows] = narrow(result, self.output_scale, out.dtype)

        if count := len(step.decodes):
            write(slice(count), self._attend_decodes(q[:count], step))
        for first, count, chunk, table in step.spans.tolist():
            if count:
                rows = slice(first, first + count)
                write(rows, self._attend_span(q, own, rows, chunk, table, step))

    def _step(self, state: tuple[torch.Tensor, ...]) -> AttentionState:
        step = AttentionState(*state)
        if self.learned_sinks and not self.qk_norm_eps:  # `state` then has no place for the norms.
            return step._replace(qk_norm=None, sink_logits=state[-1])
        return step

    def _heads(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries with their gates, keys and values, each as float32 `[tokens, heads, width]`."""
        queries, rest = x.float().tensor_split([self.num_heads * self.query_width], dim=1)
        kv = rest.unflatten(1, (-1, self.num_kv_heads, self.head_dim))
        return queries.unflatten(1, (self.num_heads, -1)), kv[:, 0], kv[:, -1]

    def _rotate_and_cache(self, x: torch.Tensor, step: AttentionState) -> tuple[torch.Tensor, torch.Tensor]:
        """Cache the step's keys and values. Returns its queries, and those as they were cached."""
        q, k, v = self._heads(x)
        q, k, v = scaled(q[..., : self.head_dim], self.q_gain), scaled(k, self.k_gain), scaled(v, self.v_gain)
        if step.qk_norm is not None:
            q = F.rms_norm(q, (self.head_dim,), step.qk_norm[0], self.qk_norm_eps)
            k = F.rms_norm(k, (self.head_dim,), step.qk_norm[1], self.qk_norm_eps)
        if self.v_norm:
            v = F.rms_norm(v, (self.head_dim,), eps=self.qk_norm_eps)
        cos, sin = step.rope.index_select(0, step.positions).view(len(x), 1, 2, -1).split(1, dim=2)
        signed_sin = torch.cat([-sin, sin], dim=2)

        def rotate(t: torch.Tensor) -> torch.Tensor:
            halves, rest = t[..., : step.rope.shape[1]].unflatten(2, (2, -1)), t[..., step.rope.shape[1] :]
            turned = (halves * cos).addcmul_(halves.flip(2), signed_sin).flatten(2)
            return torch.cat([turned, rest], dim=2) if rest.numel() else turned

        cache, fp8 = step.cache, step.cache.dtype == FP8
        k = narrow(rotate(k), self.k_scale if fp8 else None, cache.dtype)
        v = narrow(v, self.v_scale if fp8 else None, cache.dtype)
        own = torch.stack([k, v], dim=2)
        cache[step.slots // cache.shape[3], :, :, step.slots % cache.shape[3]] = own
        return rotate(q), own

    def _attend_decodes(self, q: torch.Tensor, step: AttentionState) -> torch.Tensor:
        positions = step.positions[: len(q), None]
        keys = torch.arange(int(positions.max()) + 1, device=q.device)
        visible = (keys <= positions) & _in_window(positions, keys, step)
        cached = self._gather(keys.where(visible, positions), step.decodes, step)
        # A KV head's query heads become its rows, so that it is read once.
        q = q.view(len(q), self.num_kv_heads, -1, self.head_dim)
        return self._attend(q, cached, visible[:, None, None], step).reshape(len(q), -1)

    def _attend_span(
        self, q: torch.Tensor, own: torch.Tensor, rows: slice, chunk: int, table: int, step: AttentionState
    ) -> torch.Tensor:
        """The keys are those cached before the span's chunk, and the chunk's own rows."""
        start, order = step.positions[chunk], torch.arange(rows.stop - chunk, device=q.device)
        keys, kv = step.positions[chunk : rows.stop], widen(own[chunk : rows.stop]).permute(1, 2, 0, 3)[None]
        visible = order <= order[rows.start - chunk :, None]
        if len(step.trees):
            visible &= (order < step.trees[rows, :1]) | (order >= step.trees[rows, 1:])
        if start:
            before = torch.arange(int(start), device=q.device)
            before = before[_in_window(start, before, step)]
            kv = torch.cat([self._gather(before[None], start.new_tensor([table]), step), kv], dim=3)
            keys, visible = torch.cat([before, keys]), F.pad(visible, (len(before), 0), value=True)
        visible &= _in_window(step.positions[rows, None], keys, step)
        return self._attend(q[None, rows].transpose(1, 2), kv, visible, step)[0].transpose(0, 1).flatten(1)

    def _gather(self, places: torch.Tensor, tables: torch.Tensor, step: AttentionState) -> torch.Tensor:
        """The KV cache at `[sequences, keys]` positions, as `[sequences, kv_heads, 2, keys, head_dim]`."""
        block_size = step.cache.shape[3]
        planes = torch.arange(0, 2 * self.num_kv_heads * block_size, block_size, device=places.device)
        block = step.blocks[tables[:, None] + places // block_size].long()
        entries = (block * (len(planes) * block_size) + places % block_size)[:, None] + planes[:, None]
        gathered = widen(step.cache.view(-1, self.head_dim).index_select(0, entries.flatten()))
        return gathered.view(len(places), self.num_kv_heads, 2, places.shape[1], self.head_dim)

    def _attend(
        self, q: torch.Tensor, kv: torch.Tensor, visible: torch.Tensor, step: AttentionState
    ) -> torch.Tensor:
        (k, v), (k_scale, v_scale) = kv.unbind(2), self.cache_scales(step.cache)
        scale = k_scale * self.head_dim**-0.5
        if step.sink_logits is not None:  # One more key and value, both zero, whose mask is the logit.
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
            mask = torch.where(visible, 0.0, -torch.inf).expand(*q.shape[:3], -1)
            sinks = step.sink_logits.view(q.shape[1], -1, 1).expand(*q.shape[:3], 1)
            visible = torch.cat([mask, sinks], dim=3)
        return scaled(F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True), v_scale)


def _in_window(positions: torch.Tensor, keys: torch.Tensor, step: AttentionState) -> torch.Tensor:
    size, sinks = step.window.tolist()
    return (positions - keys < size) | (keys < sinks) if size else torch.ones_like(keys, dtype=torch.bool)
