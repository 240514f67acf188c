"""FP8 with a scale for each 128x128 block of a weight, and for each 128 values of an activation's row."""

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.fp8 import FP8, FP8_MAX, widen

GROUP = 128
LEAST_PEAK = 1e-10
"""Keeps the scale of a group of zeros positive."""


def quantize_groups(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`[rows, width]` as FP8, and the `[rows, groups]` scales that take each group's peak to FP8's."""
    groups = F.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(dim=2, keepdim=True).clamp_(min=LEAST_PEAK) / FP8_MAX
    codes = (groups / scales).clamp_(-FP8_MAX, FP8_MAX).flatten(1)[:, : x.shape[1]]
    return codes.to(FP8), scales.squeeze(2)


def rounded_in_groups(x: torch.Tensor) -> torch.Tensor:
    """The float32 values that are left of `x` once it is quantized."""
    codes, scales = quantize_groups(x)
    return widen(codes) * scales.repeat_interleave(GROUP, dim=1)[:, : x.shape[1]]


def dequantize_blocks(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The float32 values of `[..., out, in]` codes. The last blocks of either axis may be partial."""
    width, depth = weight.shape[-2:]
    spread = scales.repeat_interleave(GROUP, dim=-1)[..., :depth].repeat_interleave(GROUP, dim=-2)
    return widen(weight) * spread[..., :width, :]
