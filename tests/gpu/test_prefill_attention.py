"""Chunks' attention at real shapes, over a KV cache whose unwritten and freed entries are NaN."""

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import attention_errors

pytestmark = pytest.mark.gpu
BF16, F16, GPU = torch.bfloat16, torch.float16, torch.device("cuda", 0)
CHUNKS = [(0, 777), (1000, 301), (64, 2), (0, 128), (2222, 1), (0, 1), (383, 130)]
GPT_OSS = PagedAttention(0, 64, 8, 64, learned_sinks=1)
CASES = {
    "gpt-oss sliding": (GPT_OSS, {"window": (128, 0)}),
    "Qwen3.6": (PagedAttention(0, 16, 2, 256, 1e-6, gate_gain=1.5), {"rotated": 64}),
    "groups of 7, small blocks": (
        PagedAttention(0, 28, 4, 128, q_gain=2.0),
        {"page": 16, "window": (200, 4)},
    ),
    "Llama, 16 bits": (PagedAttention(0, 32, 8, 128), {"cache_dtype": BF16}),
    "gpt-oss full": (GPT_OSS, {}),
    "Qwen3": (PagedAttention(0, 32, 4, 128, 1e-6, q_gain=3.0, k_scale=0.3, v_scale=2.0), {}),
    "float16, large blocks": (PagedAttention(0, 9, 3, 64), {"page": 256, "dtype": F16, "cache_dtype": F16}),
}


@pytest.mark.parametrize(("op", "options"), CASES.values(), ids=CASES)
def test_ragged_chunks_beside_decodes_and_padding(op, options):
    torch.manual_seed(0)
    span = prefill_tiles(GPU, BF16, op.head_dim).span(op.num_heads // op.num_kv_heads)
    options = {"dtype": BF16, "cache_dtype": FP8} | options
    errors = attention_errors(op, [70, 900] * 10, CHUNKS, span=span, device=GPU, **options)
    assert all(error < 1e-2 for error in errors), errors
