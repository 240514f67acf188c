"""The weights of one GEMM of all of a layer's experts."""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F

from llmctl.runtime.weights import int4, mxfp4, nvfp4
from llmctl.runtime.weights.fp8 import quantize, widen, widen_weights
from llmctl.runtime.weights.fp8_groups import IN_GROUPS, dequantize_blocks
from llmctl.runtime.weights.spans import to_codes


class Encoding(IntEnum):
    """Engines store these numbers."""

    PLAIN = 0
    FP8 = 1
    """With calibrated input scales."""
    FP8_BLOCKS = 2
    MXFP4 = 3
    FP8_DYNAMIC = 4
    """Scales for each tensor or output, and none for the input. It runs as blocks whose scales are 1."""
    NVFP4 = 5
    INT4 = 6

    def tensors(self, biased: bool) -> tuple[str, ...]:
        """The fields of `ExpertWeights` that hold a tensor."""
        return "weight", *_SCALES[self], *(["bias"] if biased else [])


_SCALES = {
    Encoding.PLAIN: (),
    Encoding.FP8: ("scales", "input_scales"),
    Encoding.FP8_BLOCKS: ("block_scales",),
    Encoding.MXFP4: ("scales", "exponents"),
    Encoding.FP8_DYNAMIC: ("scales", "block_scales"),
    Encoding.NVFP4: ("scales", "groups"),
    Encoding.INT4: ("groups",),
}


class ExpertWeights(NamedTuple):
    """Every tensor's first axis is the expert. Gate and up are two parts of one GEMM, and down has one."""

    encoding: Encoding
    weight: torch.Tensor
    """`[experts, parts, out, in]`. Four-bit weights have words in place of inputs: see spans.py."""
    scales: torch.Tensor | None = None
    """Float32 `[experts, parts, out]`: multiplies the sums."""
    input_scales: torch.Tensor | None = None
    """Float32 `[experts]`. A token is quantized once for all its experts, so gate and up's are all equal."""
    block_scales: torch.Tensor | None = None
    """Float32 `[experts, parts, out / 128, in / 128]`. The input is then quantized in groups of 128."""
    exponents: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    """Float32 `[experts, parts, out]`."""
    groups: torch.Tensor | None = None
    """For each expert and part, an `Nvfp4Linear`'s `groups`, or an `Int4Linear`'s `groups_by_span`."""

    def dense(self, expert: int) -> torch.Tensor:
        """The float32 `[parts * out, in]` matrix that one expert's weights stand for. Spans pad it."""
        weight = self.weight[expert]
        if self.exponents is not None:
            weight = mxfp4.unpack(weight, self.exponents[expert])
        elif self.groups is not None and self.encoding == Encoding.NVFP4:
            weight = nvfp4.unpack(weight, self.groups[expert])
        elif self.groups is not None:
            weight = int4.dequantize(to_codes(weight), self.groups[expert])
        elif self.block_scales is not None:
            weight = dequantize_blocks(weight, self.block_scales[expert])
        if self.scales is not None:
            weight = widen_weights(weight, self.scales[expert, :, :, None])
        return weight.float().flatten(0, 1)

    def apply(self, x: torch.Tensor, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """One expert's float32 `[rows, parts * out]` result, from `x` rounded as a GPU rounds it."""
        if self.block_scales is not None:
            x = IN_GROUPS.rounded(x, torch.float32)
        elif self.input_scales is not None:
            scale = float(self.input_scales[expert])
            x = widen(quantize(x, scale)) * scale
        else:
            x = x.to(dtype).float()
        bias = None if self.bias is None else self.bias[expert].flatten()
        if self.exponents is not None and self.scales is not None:
            y = mxfp4.linear(x, self.weight[expert], self.exponents[expert]) * self.scales[expert].flatten()
            return y if bias is None else y + bias
        return F.linear(x, self.dense(expert)[:, : x.shape[1]], bias)
