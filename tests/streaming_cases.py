"""Weights of each kind that the streaming GEMM takes, all with a bias, and their inputs."""

import pytest

from llmctl.runtime.kernels.tuning.streaming import STREAM_TIERS
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from llmctl.runtime.weights.linear import Linear
from tests.kernel_cases import random_tensor

each_setting = pytest.mark.parametrize(
    ("kind", "count", "role"),
    [
        (kind, rows - (kind != "fp8"), role)
        for kind in ("fp8", "16 bits")
        for rows, tier in STREAM_TIERS.items()
        for role, tiles in enumerate(tier)
        if tiles
    ],
)
"""The roles are narrow, wide and gated."""


def weights_of(kind, width, depth, dtype, device):
    bias = random_tensor((width,), dtype, device)
    if kind == "fp8":
        weight = random_tensor((width, depth), FP8, device, 16)
        return Fp8Linear("", weight, bias, 1 / 16, depth**-0.5 / 16, (1.0, 2.5))
    return Linear("", random_tensor((width, depth), dtype, device, depth**-0.5), bias, gains=(1.0, 1.0))


def input_for(linear, count, depth, dtype):
    dtype, std = (FP8, 16) if linear.input_scale else (dtype, 1)
    return random_tensor((count, depth), dtype, linear.weight.device, std)
