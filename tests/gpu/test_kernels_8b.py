"""Each kernel against a float32 reference, on random data at the Llama-3.1-8B shapes."""

import random

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.backends import plain_ops
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.executor.sampler import sample, sample_reference
from llmctl.runtime.kernels.activation import swiglu
from llmctl.runtime.kernels.norm import add_norm
from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from tests.fp8_cases import each_kind, errors_of
from tests.kernel_cases import (
    attention_case,
    poisoned_output,
    random_tensor,
    relative_error,
    sampling_settings,
)

pytestmark = pytest.mark.gpu
BF16, GPU = torch.bfloat16, torch.device("cuda", 0)
# Both sides round to FP8, and a value close to a boundary may take the other neighbour, 6 to 12% away.
FP8_LIMIT, BF16_LIMIT = 2e-2, 6e-3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("cache_dtype", "output_scale"), [(FP8, 0.01), (FP8, 0.0), (BF16, 0.0)])
@pytest.mark.parametrize("num_decodes", [1, 5, 70])
def test_paged_attention(cache_dtype, output_scale, num_decodes):
    op = PagedAttention(0, 32, 8, 128, k_gain=1.5, k_scale=0.7, v_scale=1.3, output_scale=output_scale)
    rng = random.Random(num_decodes)
    decodes = [rng.randint(1, 2500) for _ in range(num_decodes)]
    chunks = [(0, 777), (1000, 301), (64, 2), (0, 128)]
    span = prefill_tiles(GPU, BF16, 128).rows // 4
    qkv, state = attention_case(
        op, decodes, chunks, span=span, dtype=BF16, cache_dtype=cache_dtype, device=GPU
    )
    expected, got = poisoned_output(op, qkv.float()), poisoned_output(op, qkv)
    plain = state._replace(cache=state.cache.clone())
    op.reference(expected, qkv, *plain)
    op.kernel(got, qkv, *state)
    assert relative_error(state.cache, plain.cache) < 1e-3
    for rows in (slice(num_decodes), slice(num_decodes, None)):
        assert relative_error(got[rows], expected[rows]) < (FP8_LIMIT if output_scale else BF16_LIMIT)


@pytest.mark.parametrize("rows", [1, 16, 33, 100, 256, 1001])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_products(rows, shape):
    x, weight = random_tensor((rows, shape[1]), FP8, GPU, 16), random_tensor(shape, FP8, GPU, 16)
    linear = Fp8Linear("", weight, input_scale=0.01, weight_scale=0.005, gains=(1.0, 2.5))
    ours, plain = GpuOps(BF16, GPU), plain_ops.PlainOps(torch.float32)
    if shape[0] == 28672:
        assert (
            relative_error(ours.gated_linear(x, linear, 0.05), plain.gated_linear(x, linear, 0.05))
            < FP8_LIMIT
        )
    else:  # Fast accumulation keeps fewer bits than float32.
        assert relative_error(ours.linear(x, linear), plain.linear(x, linear)) < 1e-2


@each_kind
@pytest.mark.parametrize("rows", [1, 33, 256, 300])
@pytest.mark.parametrize("shape", [(4608, 3584), (4096, 5376)], ids=["Qwen2.5-7B", "Gemma-3-27B"])
def test_epilogues(kind, rows, shape):
    assert max(errors_of(kind, rows, shape, BF16, GPU)) < 1e-2


@pytest.mark.parametrize("scale", [None, 0.02])
def test_norm_and_activation(scale):
    x, residual, weight = (random_tensor(shape, BF16, GPU) for shape in [(77, 4096), (77, 4096), (4096,)])
    limit = FP8_LIMIT if scale else BF16_LIMIT
    expected = plain_ops.add_norm(x.float(), residual.float(), weight, 1e-5, scale)
    for got, wanted in zip(add_norm(x, residual, weight, 1e-5, scale), expected, strict=True):
        assert relative_error(got, wanted) < limit
    x = random_tensor((77, 28672), BF16, GPU)
    assert (
        relative_error(swiglu(x, (2.0, 1.0), scale), plain_ops.swiglu(x.float(), (2.0, 1.0), scale)) < limit
    )


@pytest.mark.parametrize("rows", [1, 3, 20, 70])
def test_sampling(rows):
    options = [{}, {"temperature": 0.8}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"top_k": 9000}]
    params = [SamplingParams(**option) for option in options * 14]
    logits = random_tensor((len(params), 128256), BF16, GPU, 2.0)
    settings = sampling_settings(params, 128256, GPU)
    got = torch.cat([sample(*each) for each in zip(logits.split(rows), settings.split(rows), strict=True)])
    assert got.tolist() == sample_reference(logits, settings).tolist()
