"""Adapters on a GPU: the kernels at the 8B shapes, and whole steps in CUDA graphs against PEFT."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from llmctl.api import pipeline
from llmctl.runtime.backends.gpu_ops import GpuOps
from llmctl.runtime.backends.plain_ops import swiglu
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_linear import Fp8Linear
from tests.engine_cases import recipe_for, tiny_checkpoint, tiny_int4
from tests.format_cases import tiny_awq, tiny_gptq
from tests.gpu.test_tensorrt import build  # noqa: F401
from tests.kernel_cases import random_tensor, relative_error
from tests.lora_cases import KINDS, generate_with, logit_errors, lora_case, peft_model, save_adapter
from tests.runtime.helpers import random_prompts, tokens_of
from tests.tiny_models import reference_greedy

pytestmark = pytest.mark.gpu
BF16, GPU = torch.bfloat16, torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("depth", "widths"),
    [
        (4096, [4096, 1024, 1024]),
        (4096, [4096]),
        (4096, [14336, 14336]),
        (14336, [4096]),
        (2048, [2064, 240]),  # No tile fits, so the terms are added after the GEMM.
    ],
)
def test_products_with_adapters_in_every_tier(depth, widths):
    torch.manual_seed(0)
    linear = Fp8Linear("", random_tensor((sum(widths), depth), FP8, GPU), input_scale=0.1, weight_scale=0.05)
    for count in (1, 64, 100, 256, 700, 2200):
        op, _, state = lora_case(count, depth, widths, [16, 8, 64, 16, 50], BF16, FP8, GPU, total=512)
        ops, expected = GpuOps(BF16, GPU), torch.empty((count, sum(widths)), device=GPU)
        ops.state = dict(zip(op.state, state[1:], strict=True))
        op.reference(expected, state.source.float() @ linear.dense().T * 0.1, *state)
        if widths[0] == 14336:
            got = ops.adapted_gated_linear(state.source, replace(linear, gains=(1.0, 2.0)), op, 0.5)
            assert relative_error(got, swiglu(expected, (1.0, 2.0), 0.5)) < 3e-2
        else:
            assert relative_error(ops.adapted_linear(state.source, linear, op), expected) < 8e-3


def test_every_fp8_value_is_widened_exactly():
    """With A and B the identity, an adapter's term is its input."""
    op, y, state = lora_case(4, 64, [64], [64], BF16, FP8, GPU)
    codes = torch.arange(256, dtype=torch.uint8, device=GPU)
    state.source.copy_(codes.masked_fill(codes % 128 == 127, 0).view(FP8).view(4, 64))  # Without NaN.
    state.pool[state.columns[:64, 0], op.offset :] = torch.eye(64, dtype=BF16, device=GPU).repeat(1, 2)
    state.owners.fill_(1)
    op.kernel(y, y.zero_(), *state)
    assert torch.equal(y.float(), state.source.float() * op.first_scale)


@pytest.mark.parametrize(("backend", "expected"), [("torch", False), ("torch", True), ("tensorrt", True)])
def test_mixed_batches_give_pefts_tokens(backend, expected, tiny_llama, tmp_path):
    """Where none is expected, the first adapter arrives while other requests are in flight."""
    adapters = [save_adapter(tiny_llama, tmp_path / name, **KINDS[name]) for name in KINDS]
    requests, prompts = [None] * 9 + [*adapters, None, adapters[0]], random_prompts([7, 150, 3] * 5)
    recipe = recipe_for(tiny_llama, {"enable_lora": expected}, backend=backend, dtype="float32")
    executor = pipeline.engine_for(recipe).start(recipe)
    models = {request: peft_model(tiny_llama, request) for request in set(requests)}
    assert tokens_of(generate_with(executor, prompts, requests, max_tokens=12)) == [
        reference_greedy(models[request], prompt, 12)
        for prompt, request in zip(prompts, requests, strict=True)
    ]


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
@pytest.mark.parametrize(
    ("make", "limit"),
    [(tiny_int4, 0.02), (tiny_awq, 0.02), (tiny_gptq, 0.02), (partial(tiny_checkpoint, fp8=True), 0.2)],
    ids=["modelopt", "awq", "gptq", "fp8"],
)
def test_adapters_on_a_quantized_base_have_pefts_logits(make, limit, backend, build, tmp_path):  # noqa: F811
    """PEFT does not round the keys and values that an FP8 base caches."""
    engine = build(make, False, "float16", keys={"enable_lora": True})
    folder = engine.checkpoint.folder
    requests = [None, *(save_adapter(folder, tmp_path / name, **KINDS[name]) for name in ("all", "patterns"))]
    executor = engine.start(engine.recipe.model_copy(update={"backend": backend}))
    assert executor.backend_name == backend
    for request, (errors, effect) in zip(requests, logit_errors(executor, folder, requests), strict=True):
        assert errors.median() < limit
        assert request is None or effect > 2 * limit
