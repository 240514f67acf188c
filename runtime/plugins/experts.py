"""A mixture of experts: each token goes through the few gated MLPs that a router picks for it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from llmctl.runtime.plugins.base import LayerPlugin
from llmctl.runtime.weights.experts import Encoding, ExpertWeights

GEMMS = ("gate_up", "down")


@dataclass(frozen=True)
class Experts(LayerPlugin):
    """Takes the normed, unquantized hidden state. Its weights are among the step's tensors."""

    name = "experts"
    in_place = True

    top_k: int
    renormalize: int = 1
    """Whether a token's gates sum to 1, which is the same as taking the softmax after the top k."""
    encoding: int = 0
    """The weights' `Encoding`."""
    biased: int = 0
    """Whether the router and both GEMMs have biases."""
    limit: float = 0.0
    """If positive, the activation is gpt-oss's SwiGLU, whose inputs are clamped to this."""
    gelu: int = 0
    """Otherwise, whether it is GELU's tanh form and not SiLU."""
    scaled_gates: int = 0
    """Whether the last of its tensors has a factor for each expert's gates."""

    @property
    def state(self) -> tuple[str, ...]:
        return tuple(f"experts.{self.layer}.{owner}.{field}" for owner, field in self._tensors())

    def named(
        self,
        router: torch.Tensor,
        bias: torch.Tensor | None,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        gate_scales: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """These weights, by the names in `state`."""
        owners = {
            "router": {"weight": router, "bias": bias, "gate_scales": gate_scales},
            "gate_up": gate_up._asdict(),
            "down": down._asdict(),
        }
        return dict(zip(self.state, (owners[owner][field] for owner, field in self._tensors()), strict=True))

    def weights(
        self, *state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, ExpertWeights, ExpertWeights]:
        """The inverse of `named`."""
        owners: dict[str, dict[str, torch.Tensor]] = {}
        for (owner, field), tensor in zip(self._tensors(), state, strict=True):
            owners.setdefault(owner, {})[field] = tensor
        gate_up, down = (ExpertWeights(Encoding(self.encoding), **owners[gemm]) for gemm in GEMMS)
        return owners["router"]["weight"], owners["router"].get("bias"), gate_up, down

    def kernel(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        from llmctl.runtime.kernels.experts import Activation, Router, experts

        router, bias, gate_up, down = self.weights(*state)
        routing = Router(
            router, bias, self.top_k, bool(self.renormalize), state[-1] if self.scaled_gates else None
        )
        experts(out, x, routing, gate_up, down, Activation(bool(self.gelu), self.limit))

    def reference(self, out: torch.Tensor, x: torch.Tensor, *state: torch.Tensor) -> None:
        router, bias, gate_up, down = self.weights(*state)
        gates, choices = self.route(x, router, bias)
        if self.scaled_gates:
            gates *= state[-1][choices]
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in choices.unique().tolist():
            tokens, places = (choices == expert).nonzero(as_tuple=True)
            hidden = self._activate(*gate_up.apply(x[tokens], expert, x.dtype).chunk(2, dim=1))
            total[tokens] += down.apply(hidden, expert, x.dtype) * gates[tokens, places, None]
        out.copy_(total)

    def route(
        self, x: torch.Tensor, router: torch.Tensor, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's gates and experts, as `[tokens, top_k]`. Of equal experts, the first is picked."""
        logits = F.linear(x.float(), router.float(), bias)
        choices = logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        if self.renormalize:
            return logits.gather(1, choices).softmax(dim=1), choices
        return logits.softmax(dim=1).gather(1, choices), choices

    def _activate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if not self.limit:
            return (F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate)) * up
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-self.limit, self.limit) + 1)

    def _tensors(self) -> list[tuple[str, str]]:
        router = [("router", field) for field in Encoding.PLAIN.tensors(bool(self.biased))]
        fields = Encoding(self.encoding).tensors(bool(self.biased))
        scales = [("router", "gate_scales")] if self.scaled_gates else []
        return router + [(gemm, field) for gemm in GEMMS for field in fields] + scales
