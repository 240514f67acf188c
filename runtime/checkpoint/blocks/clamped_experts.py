"""gpt-oss's experts: a clamped SwiGLU, and biases in the router and in both GEMMs."""

import re
from dataclasses import dataclass

from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec

_STORED = re.compile(
    r"mlp\.(router(\.bias)?|experts\.(gate_up|down)_proj(_bias|_blocks|_scales|_(weight|input)_scale)?)"
)


@dataclass(frozen=True, kw_only=True)
class ClampedExpertsSpec(ExpertsSpec):
    """`gate * sigmoid(1.702 * gate) * (up + 1)`. In every format, one tensor holds a GEMM of all experts."""

    limit: float
    """The gate is clamped to this from above, and its partner from both sides."""

    def owns(self, name: str) -> bool:
        return bool(_STORED.fullmatch(name))

    def algo_problem(self, algo: str) -> str | None:
        return None if algo in ("none", "fp8", "mxfp4") else f"{algo} is not supported for gpt-oss's experts"
