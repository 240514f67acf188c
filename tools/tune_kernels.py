"""Check and time kernel settings at the Llama-3.1-8B shapes, for runtime/kernels/tuning/.

python -m tools.tune_kernels [gemms small]
"""

from functools import partial
from itertools import chain, product
from typing import Any

import torch

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.executor.sampler import sample, sample_reference
from llmctl.runtime.kernels.activation import swiglu
from llmctl.runtime.kernels.linear import linear
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.tuning.linear import LINEAR_TIERS, LinearTiles
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import (
    relative_error,
    sampling_settings,
)
from tools.trials import BF16, DEVICE, Candidates, Trial, main, tensor

GEMMS = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}


def linear_trial(name: str, count: int, tiles: LinearTiles | None) -> Trial:
    """A norm, then the GEMM, as in a layer. Copies of the weights keep them out of the L2 cache."""
    width, depth = GEMMS[name]
    x, scale = tensor((count, depth), FP8), tensor((1,), torch.float32).fill_(0.008)
    weights = [tensor((width, depth), FP8, copy) for copy in range(8 if count <= 512 else 2)]
    residual, gain = tensor((min(count, 256), 4096), BF16), tensor((4096,), BF16)

    def cublas(weight: torch.Tensor) -> torch.Tensor:
        y = torch._scaled_mm(x, weight.T, scale, scale, out_dtype=BF16, use_fast_accum=True)
        return swiglu(y, (1.0, 1.0), 0.05) if name == "gate_up" else y

    def ours(weight: torch.Tensor) -> torch.Tensor:
        scales, dtype = ((6.4e-5, 6.4e-5 / 0.05), FP8) if name == "gate_up" else ((6.4e-5,), BF16)
        return linear(x, weight, scales, dtype, tiles) if tiles else cublas(weight)

    def run() -> None:
        for weight in weights:
            add_norm(None, residual, gain, 1e-5, 0.1)
            ours(weight)

    amount = width * depth * (1 if count <= 128 else 2 * count)
    return Trial(run, amount, relative_error(ours(weights[0]), cublas(weights[0])), len(weights))


def gemms(quick: bool) -> Candidates:
    """Every shipped setting that suits the number of rows, against cuBLASLt (None)."""
    settings = dict.fromkeys(chain(*LINEAR_TIERS.values()))
    for name, count, tiles in product(GEMMS, (128, 256, 512, 8192), settings):
        if tiles is None or min(count, 512) // 4 <= tiles.rows <= max(count, 64):
            yield f"{name} {count}", tiles, partial(linear_trial, name, count, tiles)


def small(quick: bool) -> Candidates:
    def sampling(rows: int, **options: Any) -> Trial:
        logits = tensor((rows, 128256), BF16)
        settings = sampling_settings([SamplingParams(**options)] * rows, 128256, DEVICE)
        wrong = sample(logits, settings)[:16, 0] != sample_reference(logits[:16], settings[:16])[:, 0]
        return Trial(partial(sample, logits, settings), logits.nbytes, wrong.float().mean().item())

    def norm(rows: int) -> Trial:
        inputs = (tensor((rows, 4096), BF16), tensor((rows, 4096), BF16, 1), tensor((4096,), BF16), 1e-5, 0.1)
        expected = plain_ops.add_norm(*inputs)[0]
        return Trial(
            partial(add_norm, *inputs), rows * 4096 * 7, relative_error(add_norm(*inputs)[0], expected)
        )

    def activation(rows: int) -> Trial:
        inputs = (tensor((rows, 28672), BF16), (1.5, 1.0), 0.1)
        error = relative_error(swiglu(*inputs), plain_ops.swiglu(*inputs))
        return Trial(partial(swiglu, *inputs), rows * 14336 * 5, error)

    for rows, options in product(
        (1, 256), [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 1}]
    ):
        yield f"sample {rows}", options, partial(sampling, rows, **options)
    for rows, trial in product((1, 256, 8192), (norm, activation)):
        yield f"elementwise {rows}", trial.__name__, partial(trial, rows)


if __name__ == "__main__":
    main(__spec__.name, ["gemms", "small"])
