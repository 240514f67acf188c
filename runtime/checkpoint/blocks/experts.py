"""A mixture of experts: many gated MLPs, of which a router picks a few for each token."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import BlockSpec, Gemm
from llmctl.runtime.checkpoint.blocks.mlp import is_gelu
from llmctl.runtime.checkpoint.keys import Config, size

MOST_EXPERTS = 1024
"""The routing kernel holds a token's logits for all of them in registers."""

# The same family's experts are named and split in several ways, depending on the program that saved them.
ROUTERS = ("gate", "router.layer", "router", "router.proj")
SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
"""Gate, up and down, where each expert is a module `experts.N` of its own."""
STACKED = (("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj"))
"""Gate and up, then down, where one tensor holds all experts."""


@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    hidden_size: int
    intermediate_size: int
    """Of one expert."""
    num_experts: int
    top_k: int
    renormalize: bool = True
    """Whether the gates of a token's experts are scaled to sum to 1."""
    module: str = "mlp"
    """As published. `transformers` also accepts `mlp`. Empty if the layer itself holds the experts."""
    gelu: bool = False
    """The activation is GELU's tanh form, not SiLU."""

    @classmethod
    def from_config(
        cls,
        config: Config,
        width_key: str = "intermediate_size",
        top_k_key: str = "num_experts_per_tok",
        **fields: Any,
    ) -> Self:
        count, top_k = size(config, count_key(config)), size(config, top_k_key)
        if count > MOST_EXPERTS:
            raise InputError(
                f"{count_key(config)} is {count}, but llmctl runs at most {MOST_EXPERTS} experts"
            )
        if top_k > count:
            raise InputError(f"{top_k_key} is {top_k}, but the model has only {count} experts")
        fields.setdefault("gelu", is_gelu(config))
        return cls(size(config, "hidden_size"), size(config, width_key), count, top_k, **fields)

    @property
    def gemms(self) -> dict[str, Gemm]:
        """The router and the experts all run inside the plugin."""
        return {}

    def module_in(self, layer: int) -> str:
        """The full name of the module that holds the router and the experts."""
        return f"model.layers.{layer}.{self.module}".removesuffix(".")

    def owns(self, name: str) -> bool:
        module, _, rest = name.partition(".")
        if module not in (self.module, "mlp"):
            return False
        if found := re.fullmatch(r"experts\.(\d+)\.(\w+)", rest):
            return int(found[1]) < self.num_experts and any(found[2] in names for names in SEPARATE)
        return rest.removesuffix(".weight") in ROUTERS or any(rest in names for names in STACKED)

    def algo_problem(self, algo: str) -> str | None:
        return "mxfp4 is supported only for gpt-oss's experts" if algo == "mxfp4" else None

    def split_problem(self, ranks: int) -> str | None:
        if self.intermediate_size % ranks:
            return f"does not divide the experts' intermediate size of {self.intermediate_size}"
        return None

    def split(self, ranks: int) -> Self:
        """Each rank holds a slice of every expert, so that the ranks' loads are equal under any routing."""
        return replace(self, intermediate_size=self.intermediate_size // ranks)

    def experts_touched(self, tokens: float) -> float:
        """How many experts a step of so many tokens uses on average, if routing is even."""
        return self.num_experts * (1 - (1 - self.top_k / self.num_experts) ** tokens)

    @property
    def parameters(self) -> int:
        return round(self._parameters(self.num_experts))

    @property
    def active_parameters(self) -> int:
        return round(self._parameters(self.top_k))

    def parameters_read(self, tokens: float) -> float:
        return self._parameters(self.experts_touched(tokens))

    @property
    def activation_width(self) -> int:
        return 2 * self.top_k * (self.intermediate_size + self.hidden_size) + 4 * self.num_experts

    def _parameters(self, experts: float) -> float:
        """Of the router and so many experts."""
        return self.hidden_size * (self.num_experts + 3 * self.intermediate_size * experts)


def count_key(config: Config) -> str:
    """Qwen publishes `num_experts`, which `transformers` saves as `num_local_experts`."""
    return "num_experts" if "num_experts" in config else "num_local_experts"
