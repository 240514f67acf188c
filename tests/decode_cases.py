"""Steps that only decode, for the tests of Hopper's kernel with and without a GPU."""

import torch

from llmctl.runtime.kernels.attention_args import ARRIVALS
from llmctl.runtime.plugins.paged_attention import PagedAttention
from llmctl.runtime.weights.fp8 import FP8
from tests.kernel_cases import attention_case, poisoned_output, relative_error, spoil_what_is_not_kept

MODELS = {
    "Llama": (PagedAttention(0, 32, 8, 128, k_gain=1.5, v_gain=0.7, k_scale=0.5, v_scale=2.0), {}),
    "groups of 7, small blocks, a window": (
        PagedAttention(0, 28, 4, 128, q_gain=2.0),
        {"page": 16, "window": (200, 4)},
    ),
    "learned sinks": (PagedAttention(0, 64, 8, 64, learned_sinks=1), {"window": (150, 0)}),
    "norm, gate, partial RoPE": (PagedAttention(0, 16, 2, 128, 0.5, gate_gain=1.5), {"rotated": 64}),
    "16 bits": (PagedAttention(0, 32, 4, 128, 1e-6), {"cache_dtype": None}),
    "16 bits, large blocks": (PagedAttention(0, 9, 3, 64), {"page": 256, "cache_dtype": None}),
}
LOADS = {
    "one short": [(150, 1)],
    "one long": [(2100, 1)],
    "even": [(1100, 1)] * 3,
    "ragged": [(0, 1), (1, 1), (63, 1), (3000, 1), (64, 1), (0, 1), (700, 1), (256, 1), (31, 1)],
    "drafts": [(1022, 5), (0, 3), (70, 1), (127, 2)],
}
"""Each sequence's cached tokens and rows. Rows after the first are a draft's, and share its table."""


def decode_errors(op, load, *, dtype, cache_dtype=FP8, **options):
    """The kernel's error in each row, and then in what it caches, over a spoilt KV cache."""
    qkv, state = attention_case(
        op, (), load, span=1, dtype=dtype, cache_dtype=cache_dtype or dtype, **options
    )
    spoil_what_is_not_kept(state)
    state = state._replace(decodes=state.spans[state.spans[:, 0].argsort(), 3], spans=state.spans[:0])
    expected, got, cache = poisoned_output(op, qkv.float()), poisoned_output(op, qkv), state.cache.clone()
    op.reference(expected, qkv, *state._replace(cache=cache))
    op.kernel(got, qkv, *state)
    assert not state.workspace[-ARRIVALS:].view(torch.int32).any()
    assert torch.equal(state.cache.float().isnan(), cache.float().isnan())
    written = state.slots // cache.shape[3], ..., state.slots % cache.shape[3], slice(None)
    pairs = [*zip(got, expected, strict=True), (state.cache.float()[written], cache.float()[written])]
    return [relative_error(*pair) for pair in pairs]
