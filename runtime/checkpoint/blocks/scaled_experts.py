"""Gemma 4's experts, whose router scales each of its inputs and each expert's gate."""

from dataclasses import dataclass

from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec

INPUT_SCALES, GATE_SCALES = "router.scale", "router.per_expert_scale"


@dataclass(frozen=True)
class ScaledExpertsSpec(ExpertsSpec):
    """`router` and `experts` are modules of the layer itself."""

    norm: str = "pre_feedforward_layernorm_2"
    """The norm before the experts. The router's input has its own scales in place of that norm's weights."""

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {INPUT_SCALES: (self.hidden_size,), GATE_SCALES: (self.num_experts,)}

    def owns(self, name: str) -> bool:
        return name in self.tensors or super().owns(f"mlp.{name}")
