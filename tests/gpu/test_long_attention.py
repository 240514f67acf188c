"""Attention over 100,000 keys against float32, with a needle among weights too small for narrow sums."""

import pytest
import torch

pytest.importorskip("triton")

from llmctl.runtime.kernels.tuning.attention import prefill_tiles
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import attention_case, poisoned_output, relative_error

pytestmark = pytest.mark.gpu
BF16, GPU = torch.bfloat16, torch.device("cuda", 0)
KEYS, PAGE, HEADS, KV_HEADS, DIMS = 100_000, 64, 8, 2, 128
OP = PagedAttention(0, HEADS, KV_HEADS, DIMS)
LIMIT = 6e-3


def haystack(rows, needle, lead, cache_dtype):
    """Queries, keys and values. One key's score leads by `lead`.

    The needle's value fills the first half of a head and the others' fill the second, all with one sign. So
    the second half of an output consists of the small weights alone.
    """
    direction = torch.randn(DIMS, device=GPU).sign()
    q = direction + 0.1 * torch.randn(rows, HEADS, DIMS, device=GPU)
    k, v = 0.3 * torch.randn(KEYS, KV_HEADS, DIMS, device=GPU), torch.rand(KEYS, KV_HEADS, DIMS, device=GPU)
    k[needle] = direction * lead / DIMS**0.5
    v[..., : DIMS // 2] = 0
    v[needle] = (torch.arange(DIMS, device=GPU) < DIMS // 2).float()
    return q.to(BF16), k.to(cache_dtype).to(BF16), v.to(cache_dtype).to(BF16)


def in_float32(q, k, v):
    k, v = (each.float().repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / DIMS**0.5
    places = torch.arange(KEYS, device=GPU)
    scores.masked_fill_(places > places[-len(q) :, None], -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)


@pytest.mark.parametrize("cache_dtype", [FP8, BF16], ids=["fp8", "bf16"])
@pytest.mark.parametrize("needle", [3, 90_000], ids=["early", "late"])
@pytest.mark.parametrize("lead", [11.3, 14.2], ids=["half the weight", "most of it"])
@pytest.mark.parametrize(
    ("rows", "decoding"), [(150, False), (1, True), (150, True)], ids=["prefill", "split decode", "decodes"]
)
def test_a_needle_drowns_no_small_weights(rows, decoding, lead, needle, cache_dtype):
    torch.manual_seed(0)
    q, k, v = haystack(rows, needle, lead, cache_dtype)
    span, chunk = prefill_tiles(GPU, BF16, DIMS).span(HEADS // KV_HEADS), (KEYS - rows, rows)
    _, state = attention_case(OP, (), [chunk], span=span, dtype=BF16, cache_dtype=cache_dtype, device=GPU)
    if decoding:  # They share a table, as a draft's rows do.
        state = state._replace(decodes=torch.zeros_like(state.slots), spans=state.spans[:0])
    state.rope[:, : DIMS // 2], state.rope[:, DIMS // 2 :] = 1, 0
    places = torch.arange(KEYS - rows, device=GPU)
    cached = torch.stack([k, v], dim=2)[:-rows].to(cache_dtype)
    state.cache[state.blocks[places // PAGE], :, :, places % PAGE] = cached
    qkv = torch.cat([q, k[-rows:], v[-rows:]], dim=1).flatten(1)
    out = poisoned_output(OP, qkv)
    OP.kernel(out, qkv, *state)
    halves = zip(out.view_as(q).chunk(2, dim=2), in_float32(q, k, v).chunk(2, dim=2), strict=True)
    errors = [relative_error(got, expected) for got, expected in halves]
    assert all(error < LIMIT for error in errors), errors
