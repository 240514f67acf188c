"""FP8 with a scale for each 128x128 block of a weight, and for each 128 values of an activation's row."""

import torch

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.weights.activations import Fp8PerBlock
from llmctl.runtime.weights.fp8 import widen_weights

GROUP = 128
IN_GROUPS = Fp8PerBlock(GROUP)


def block_counts(width: int, depth: int) -> tuple[int, int]:
    """The last blocks of either axis may be partial."""
    return cdiv(width, GROUP), cdiv(depth, GROUP)


def dequantize_blocks(weight: torch.Tensor, scales: torch.Tensor, first_row: int = 0) -> torch.Tensor:
    """The float32 values of `[..., out, in]` codes, which start at this row of the blocks."""
    width, depth = weight.shape[-2:]
    spread = scales.repeat_interleave(GROUP, dim=-2)[..., first_row : first_row + width, :]
    return widen_weights(weight, spread.repeat_interleave(GROUP, dim=-1)[..., :depth])
