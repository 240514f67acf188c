"""What calibration needs to know of experts, which `transformers` holds as one module for each layer.

ModelOpt takes an expert's weight scales from its weights, and gives all of a layer's experts the same input
scales: the largest inputs that any of them met. So an expert that no sample reaches still has safe scales.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from llmctl.runtime.checkpoint.blocks.experts import SEPARATE

_SCALE = re.compile(r"(model\.layers\.\d+)(?:\.\w+)?\.experts\.(\d+)\.(\w+)\.(weight|input)_scale")


def experts_modules(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.rpartition(".")[2] == "experts"]


@dataclass
class Coverage:
    """Which experts the router has picked."""

    total: int
    seen: set[tuple[int, int]] = field(default_factory=set)

    @property
    def unseen(self) -> int | None:
        """None if the model has no experts."""
        return self.total - len(self.seen) if self.total else None

    def note(self, module: Any, arguments: tuple) -> None:
        """The module takes the hidden state, each token's experts, and their gates."""
        self.seen.update((id(module), expert) for expert in arguments[1].unique().tolist())


@contextmanager
def watching_experts(model: Any) -> Iterator[Coverage]:
    modules = experts_modules(model)
    coverage = Coverage(sum(module.num_experts for module in modules))
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(coverage.note))
        yield coverage


def expert_quantizer(model: Any, scale: str) -> Any:
    """ModelOpt's quantizer behind the exported scale of this name, or None if that is no expert's."""
    if not (found := _SCALE.fullmatch(scale)):
        return None
    layer, expert, projection, kind = found.groups()
    (module,) = experts_modules(model.get_submodule(layer))
    gemm = "down_proj" if any(projection == down for _, _, down in SEPARATE) else "gate_up_proj"
    quantizer = "input_quantizer" if kind == "input" else f"weight_quantizers.{expert}"
    return module.get_submodule(f"{gemm}_{quantizer}")
