"""FP8 GEMMs with everything that their epilogue can take."""

import pytest
import torch

from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import PlainOps
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear
from tests.kernel_cases import random_tensor, relative_error

each_kind = pytest.mark.parametrize("kind", ["bias", "gelu", "channels", "tokens and channels, with a bias"])


def errors_of(kind, rows, shape, dtype, device):
    """Of the plain GEMM, and of the gated one."""
    torch.manual_seed(rows)
    dynamic, weight = "tokens" in kind, random_tensor(shape, FP8, device, 16)
    x = random_tensor((rows, shape[1]), dtype if dynamic else FP8, device, 0.16 if dynamic else 16)
    scale = 0.4 * shape[1] ** -0.5
    keys = {"input_scale": None if dynamic else 0.01, "gains": (1.0, 2.5), "gelu": kind == "gelu"}
    keys["bias"] = random_tensor(shape[:1], dtype, device) if "bias" in kind else None
    if "channels" in kind:
        linear = ChannelLinear("", weight, scales=scale * (0.5 + torch.rand(shape[0], device=device)), **keys)
    else:
        linear = Fp8Linear("", weight, weight_scale=scale, **keys)
    ours, plain = GpuOps(dtype, torch.device(device)), PlainOps(torch.float32)
    return (
        relative_error(ours.linear(x, linear), plain.linear(x, linear)),
        relative_error(ours.gated_linear(x, linear, None), plain.gated_linear(x, linear, None)),
    )
