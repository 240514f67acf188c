"""The settings of Hopper's INT4 GEMMs, and how far a GEMM is from float32."""

from dataclasses import replace

import pytest
import torch

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import swiglu
from llmctl.runtime.kernels.tuning.int4 import HOPPER_INT4_TIERS, hopper_int4_tiles
from tests.kernel_cases import int4_case, random_tensor, relative_error

each_setting = pytest.mark.parametrize(
    ("count", "role"),
    [
        (max(1, rows - 1) if rows <= 256 else 300 if rows <= 2048 else 2200, role)
        for rows, tier in HOPPER_INT4_TIERS.items()
        for role, tiles in enumerate(tier)
        if tiles
    ],
)
"""The roles are ordinary, deep, wide and gated."""
each_option = pytest.mark.parametrize(
    ("count", "dtype", "options"),
    [
        (1, torch.bfloat16, {"symmetric": True, "smoothed": True}),
        (1, torch.bfloat16, {"biased": True, "gated": True}),
        (2, torch.float16, {"shuffled": True, "smoothed": True, "symmetric": True}),
        (40, torch.bfloat16, {"symmetric": True, "biased": True, "gated": True}),
        (40, torch.float16, {"shuffled": True, "smoothed": True, "gated": True, "gelu": True}),
    ],
)


each_magnitude = pytest.mark.parametrize(
    ("dtype", "gain", "outlier"),
    [
        (torch.bfloat16, 1e-9, 1),
        (torch.bfloat16, 1e9, 1),
        (torch.bfloat16, 1, 3000),
        (torch.float16, 1e-2, 1),
        (torch.float16, 1e2, 1),
        (torch.float16, 1, 1000),
    ],
)
"""With few rows, the products of codes are tiny, and the zeros are taken from their sums."""


def error_of(count, width, depth, dtype, device, *, gated=False, gelu=False, gain=1, outlier=1, **options):
    """The input's storage goes on with rows of NaN. The weights that follow are fewer than are fetched."""
    linear, matrix = int4_case(width, depth, 128, dtype, device, **options)
    linear, ops = replace(linear, gelu=gelu), GpuOps(dtype, device)
    x = torch.full((count + 2, depth), torch.nan, dtype=dtype, device=device)[:count]
    x.copy_(random_tensor((count, depth), dtype, device) * gain)
    x[:, 3] *= outlier
    ops.expect({linear: torch.zeros(70_001, dtype=torch.uint8, device=device)})
    assert hopper_int4_tiles(x, linear, gated)
    expected = x.float() @ matrix.T + (0 if linear.bias is None else linear.bias)
    if gated:
        return relative_error(ops.gated_linear(x, linear, None), swiglu(expected, (1.0, 1.0), None, gelu))
    return relative_error(ops.linear(x, linear), expected)
