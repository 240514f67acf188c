"""Other ways to write a segment as ONNX or to compile it, which `tools.segments` times."""

from dataclasses import dataclass, replace

import torch

from llmctl.builder.compiler import USUAL_TOKENS, Range
from llmctl.builder.dense import FLOAT
from llmctl.builder.graph import Value
from llmctl.builder.segments import SegmentOps
from llmctl.runtime.plugins.base import Plugin
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear

SIZES = (1, 256, 8192)
DTYPE = torch.bfloat16


class HalfScales(SegmentOps):
    """Scales, and so the operands of Q/DQ, in the activations' type."""

    def dequantize(self, x: str, scale: float) -> str:
        return self.graph.node("DequantizeLinear", x, self.graph.scalar(scale, DTYPE))

    def narrow(self, wide: str, width: int, scale: float | None) -> Value:
        graph = self.graph
        x = graph.cast(wide, FLOAT, DTYPE)
        x = graph.node("QuantizeLinear", x, graph.scalar(scale, DTYPE), graph.scalar(0, FP8))
        return self.give(x, width, FP8)


class BakedScales(SegmentOps):
    """Each GEMM's own scales in its Q/DQ. That saves a pass over qkv, but no two layers share kernels."""

    def gemm(self, x: str, linear: Linear) -> str:
        weight = self.dequantize(self.graph.weight(linear.weight), linear.weight_scale)
        return self.graph.node("Gemm", self.dequantize(x, linear.input_scale), weight, transB=1)


class Float32Gemms(SegmentOps):
    """The cast after the GEMM, not before it."""

    def dequantize(self, x: str, scale: float) -> str:
        return self.graph.node("DequantizeLinear", x, self.graph.scalar(scale))

    def gemm(self, x: str, linear: Linear) -> str:
        return self.graph.cast(super().gemm(x, linear), FLOAT, DTYPE)


class InputMajorWeights(SegmentOps):
    """Weights stored as `[in, out]`."""

    def gemm(self, x: str, linear: Linear) -> str:
        weight = self.graph.weight(linear.weight.view(torch.uint8).T.contiguous().view(FP8))
        operands = self.dequantize(x, linear.input_scale), self.dequantize(weight, linear.weight_scale)
        return self.graph.node("MatMul", *operands)


class SeparateGateUp(SegmentOps):
    def halves(self, x: str, gate_up: Linear) -> list[str]:
        return [self.gemm(x, replace(gate_up, weight=half)) for half in gate_up.weight.chunk(2)]


class SeparateQkv(SegmentOps):
    def linear(self, x: Value, linear: Linear) -> Value:
        if not linear.name.endswith("qkv"):
            return super().linear(x, linear)
        name, keys = self.take(x), (len(linear.weight) - x.width) // 2
        parts = [
            self.gemm(name, replace(linear, weight=w)) for w in linear.weight.split([x.width, keys, keys])
        ]
        return self.give(self.graph.node("Concat", *parts, axis=1), len(linear.weight), DTYPE)


class QuantizeInPlan(SegmentOps):
    """Attention's output enters the plan unquantized, so that every DQ has its Q beside it."""

    def plugin(self, plugin: Plugin, x: Value) -> Value:
        return super().plugin(replace(plugin, output_scale=0.0), x)

    def linear(self, x: Value, linear: Linear) -> Value:
        if x.dtype != FP8 and linear.input_scale:
            x = self.narrow(self.graph.cast(self.take(x), DTYPE, FLOAT), x.width, linear.input_scale)
        return super().linear(x, linear)


@dataclass(frozen=True)
class Variant:
    ops: type[SegmentOps] = SegmentOps
    profiles: tuple[Range, ...] = (Range(1, USUAL_TOKENS, 8192),)
    """Each is built as a plan of its own, and a size runs on the first that holds it."""
    target: str | None = None
    """Default: this GPU."""


VARIANTS = {
    "shipped": Variant(),
    "decode-and-prefill-profiles": Variant(
        profiles=(Range(1, 1, 16), Range(17, 256, 512), Range(513, 8192, 8192))
    ),
    "fixed-shapes": Variant(profiles=tuple(Range(size, size, size) for size in SIZES)),
    "built-for-sm89": Variant(target="sm89"),
    "baked-scales": Variant(BakedScales),
    "bf16-scales": Variant(HalfScales),
    "float32-gemms": Variant(Float32Gemms),
    "input-major-weights": Variant(InputMajorWeights),
    "separate-gate-up": Variant(SeparateGateUp),
    "separate-qkv": Variant(SeparateQkv),
    "quantize-in-plan": Variant(QuantizeInPlan),
}
