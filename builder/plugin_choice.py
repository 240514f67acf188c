"""Which GEMMs `build.plugin_config` takes out of the plans."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llmctl.recipes.build_options import PluginConfig
from llmctl.runtime.checkpoint.inventory import HEAD
from llmctl.runtime.weights.linear import Linear

FASTER_IN_OUR_KERNELS = {"sm90"}
"""The targets on which that was measured. TensorRT-RTX has no kernels of its own for Hopper."""


@dataclass(frozen=True)
class PluginChoice:
    config: PluginConfig = field(default_factory=PluginConfig)
    targets: Sequence[str] = ("sm89",)

    def takes(self, linear: Linear, *, gated: bool) -> bool:
        asked = self.config.gemm_swiglu_plugin if gated else self.config.gemm_plugin
        if asked != "auto":
            return asked
        faster = set(self.targets) <= FASTER_IN_OUR_KERNELS
        if type(linear) is Linear:
            return faster and linear.name == HEAD
        widened_in_a_plan = type(linear).onnx is Linear.onnx
        return widened_in_a_plan or faster
