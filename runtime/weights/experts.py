"""The weights of one GEMM of all of a layer's experts."""

from enum import IntEnum
from typing import NamedTuple

import torch

from llmctl.runtime.weights import mxfp4
from llmctl.runtime.weights.fp8 import quantize, widen
from llmctl.runtime.weights.fp8_groups import dequantize_blocks, rounded_in_groups


class Encoding(IntEnum):
    """Engines store these numbers."""

    PLAIN = 0
    FP8 = 1
    """With calibrated input scales."""
    FP8_BLOCKS = 2
    MXFP4 = 3

    def tensors(self, biased: bool) -> tuple[str, ...]:
        """The fields of `ExpertWeights` that hold a tensor."""
        return "weight", *_SCALES[self], *(["bias"] if biased else [])


_SCALES = {
    Encoding.PLAIN: (),
    Encoding.FP8: ("scales", "input_scales"),
    Encoding.FP8_BLOCKS: ("scales",),
    Encoding.MXFP4: ("scales", "exponents"),
}


class ExpertWeights(NamedTuple):
    """Every tensor's first axis is the expert. Gate and up are two parts of one GEMM, and down has one."""

    encoding: Encoding
    weight: torch.Tensor
    """`[experts, parts, out, in]`. MXFP4 has words in place of inputs, as mxfp4.py describes."""
    scales: torch.Tensor | None = None
    """Float32 `[experts, parts, out]`, or for blocks `[experts, parts, out / 128, in / 128]`."""
    input_scales: torch.Tensor | None = None
    """Float32 `[experts]`. A token is quantized once for all its experts, so gate and up's are all equal."""
    exponents: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    """Float32 `[experts, parts, out]`."""

    def apply(self, x: torch.Tensor, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """One expert's float32 `[rows, parts * out]` result, from `x` rounded as a GPU rounds it."""
        weight = self.weight[expert]
        scales = None if self.scales is None else self.scales[expert]
        if self.input_scales is not None and scales is not None:
            scale = float(self.input_scales[expert])
            y = widen(quantize(x, scale)) @ widen(weight).flatten(0, 1).T * (scales.flatten() * scale)
        elif self.exponents is not None and scales is not None:
            values = mxfp4.unpack(weight, scales, self.exponents[expert])[..., : x.shape[1]]
            y = x.to(dtype).float() @ values.flatten(0, 1).T
        elif scales is not None:
            y = rounded_in_groups(x) @ dequantize_blocks(weight, scales).flatten(0, 1).T
        else:
            y = x.to(dtype).float() @ weight.float().flatten(0, 1).T
        return y if self.bias is None else y + self.bias[expert].flatten()
