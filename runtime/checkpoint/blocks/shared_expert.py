"""A mixture of experts beside a shared expert, which is an MLP that every token goes through."""

from dataclasses import dataclass, replace
from typing import Self

from llmctl.runtime.checkpoint.blocks.base import BlockSpec, Gemm, Projection
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.blocks.mlp import MlpSpec


@dataclass(frozen=True, kw_only=True)
class SharedExpertSpec(ExpertsSpec):
    """`experts(x) + sigmoid(shared_expert_gate(x)) * shared_expert(x)`."""

    shared_size: int
    """The shared expert's intermediate size."""

    @property
    def shared(self) -> MlpSpec:
        return MlpSpec(self.hidden_size, self.shared_size, module="mlp.shared_expert")

    @property
    def gemms(self) -> dict[str, Gemm]:
        gate = Gemm(self.hidden_size, (Projection("mlp.shared_expert_gate", 1),), adaptable=False)
        return {"shared_gate": gate, **self.shared.gemms}

    def owns(self, name: str) -> bool:
        return BlockSpec.owns(self, name) or super().owns(name)

    def split_problem(self, ranks: int) -> str | None:
        if self.shared_size % ranks:
            return f"does not divide the shared expert's intermediate size of {self.shared_size}"
        return super().split_problem(ranks)

    def split(self, ranks: int) -> Self:
        return replace(super().split(ranks), shared_size=self.shared_size // ranks)

    @property
    def activation_width(self) -> int:
        return super().activation_width + self.shared.activation_width

    def _parameters(self, experts: float) -> float:
        return super()._parameters(experts) + sum(gemm.parameters for gemm in self.gemms.values())
