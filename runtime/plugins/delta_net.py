"""The gated delta net of Qwen3.5: a causal convolution, the delta rule, and a gated norm."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from llmctl.runtime.kernels.delta_args import L2_EPS, DeltaNetParams, DeltaNetState
from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.fp8 import FP8, narrow, scaled

LAYER_STATE = (
    "conv_state", "delta_state", "state_decodes", "state_chunks", "delta_conv", "delta_decay", "delta_norm",
)  # fmt: skip


@dataclass(frozen=True)
class GatedDeltaNet(DeltaNetParams, LayerPlugin):
    """Takes the fused projection to queries, keys, values and `z`, and then `DeltaNetState.gates`.

    Rows that belong to no sequence come out as zeros.
    """

    name = "gated_delta_net"

    @property
    def state(self) -> tuple[str, ...]:
        return *(f"{name}.{self.layer}" for name in LAYER_STATE), "positions"

    def output(self, width: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        return self.num_value_heads * self.value_dim, FP8 if self.output_scale else dtype

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.delta_net import Launch

        Launch(self, out, x, DeltaNetState(*state)).run()

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        step = DeltaNetState(*state)
        qkv, z = x[:, : self.channels], x[:, self.channels :]
        b, a = step.gates.float().chunk(2, dim=1)
        rate, bias = step.decay_weight
        beta, decay = torch.sigmoid(b * self.b_gain), torch.exp(-rate * F.softplus(a * self.a_gain + bias))
        mixed = torch.zeros((len(x), self.num_value_heads, self.value_dim), device=x.device)
        used = torch.zeros((len(x), 1), dtype=torch.bool, device=x.device)
        decodes = [(row, 1, 1, slot) for row, slot in enumerate(step.decodes.tolist())]
        for first, count, keep, slot in decodes + step.chunks.tolist():
            if not count:
                continue
            rows, position = slice(first, first + count), int(step.positions[first])
            convolved = self._convolve(qkv[rows], step.conv_state[slot], position, keep, step.conv_weight)
            if position == 0:
                step.delta_state[slot] = 0
            mixed[rows] = self._delta_rule(convolved, beta[rows], decay[rows], step.delta_state[slot], keep)
            used[rows] = True
        normed = F.rms_norm(mixed, (self.value_dim,), step.norm_weight, self.norm_eps).flatten(1)
        gated = normed * F.silu(scaled(z.float(), self.z_gain))
        out.copy_(narrow(gated.where(used, 0), self.output_scale, out.dtype))

    def _convolve(
        self, qkv: torch.Tensor, ring: torch.Tensor, position: int, keep: int, weight: torch.Tensor
    ) -> torch.Tensor:
        """Convolves one sequence's rows, and leaves the last of the first `keep` rows in its ring."""
        width = self.conv_width
        earlier = torch.arange(position - width + 1, position, device=qkv.device)
        inputs = torch.cat([ring[earlier % width].where(earlier[:, None] >= 0, 0), qkv]).float()
        kept = torch.arange(max(keep - width, 0), keep, device=qkv.device)
        ring[(position + kept) % width] = qkv[kept]
        total = torch.stack([inputs[tap : tap + len(qkv)] * weight[tap] for tap in range(width)]).sum(0)
        return F.silu(scaled(total, self.qkv_gain))

    def _delta_rule(
        self, qkv: torch.Tensor, beta: torch.Tensor, decay: torch.Tensor, state: torch.Tensor, keep: int
    ) -> torch.Tensor:
        """One token after another. `state` is advanced in place by the first `keep` of them."""
        qk, v = qkv.tensor_split([2 * self.num_key_heads * self.key_dim], dim=1)
        qk = qk.view(len(qkv), 2, self.num_key_heads, 1, self.key_dim)
        qk = qk * torch.rsqrt(qk.square().sum(dim=-1, keepdim=True) + L2_EPS)
        q, k = qk.repeat_interleave(self.num_value_heads // self.num_key_heads, dim=2).unbind(1)
        v = v.view(len(qkv), self.num_value_heads, 1, self.value_dim)
        outputs = []
        for row in range(len(qkv)):
            if row == keep:
                state = state.clone()
            state.mul_(decay[row, :, None, None])
            correction = (v[row] - k[row] @ state) * beta[row, :, None, None]
            state.addcmul_(k[row].mT, correction)
            outputs.append((q[row] @ state)[:, 0])
        return torch.stack(outputs) * self.key_dim**-0.5
