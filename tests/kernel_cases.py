"""Random inputs for the kernels, shared by the interpreter's tests, the GPU's, and the tuner."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.attention_args import ARRIVALS, AttentionState
from llmctl.runtime.scheduler.sampling import Sampling
from llmctl.runtime.weights.fp8 import FP8, narrow
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear


def relative_error(got, expected):
    return ((got.float() - expected.float()).norm() / expected.float().norm()).item()


def random_tensor(shape, dtype, device, std=1.0):
    values = (
        torch.randn(shape, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16) * std
    )
    return narrow(values, 1.0 if dtype == FP8 else None, dtype)


def int4_case(
    width, inputs, group_size, dtype, device, *, shuffled=False, smoothed=False, biased=False, symmetric=False
):
    """Random packed weights, and the float32 matrix that they stand for, computed without the packing."""
    codes = torch.randint(16, (width, inputs), dtype=torch.uint8, device=device)
    shape = (cdiv(inputs, group_size), width)
    scales = ((torch.rand(shape, device=device) + 0.5) / (6 * inputs**0.5)).to(dtype)
    zeros = torch.randint(*((8, 9) if symmetric else (16,)), shape, device=device)
    group_of = (torch.randperm if shuffled else torch.arange)(inputs, device=device) // group_size
    smoothing = (torch.rand(inputs, device=device) + 0.5).to(dtype) if smoothed else None
    bias = torch.randn(width, device=device).to(dtype) if biased else None
    linear = Int4Linear.pack("", codes, scales, zeros, group_of, dtype)
    matrix = (codes.float() - zeros.float().T[:, group_of]) * scales.float().T[:, group_of]
    linear = replace(linear, smoothing=smoothing, bias=bias, gains=(1.0, 1.0))
    return linear, matrix * smoothing if smoothed else matrix


def nvfp4_case(width, inputs, dtype, device, *, biased=False):
    """The same for NVFP4. Every finite FP8 number is among its scales."""
    codes = torch.randint(16, (width, inputs), dtype=torch.uint8, device=device)
    octets = torch.randint(0x60, 0x7F, (width, inputs // 16), dtype=torch.uint8, device=device)
    finite = torch.tensor([at for at in range(256) if at % 128 != 127], dtype=torch.uint8)
    octets.view(-1)[: len(finite)] = finite[: octets.numel()]
    scales, scale = octets.view(torch.float8_e4m3fn), 1 / (600 * inputs**0.5)
    bias = torch.randn(width, device=device).to(dtype) if biased else None
    linear = replace(
        Nvfp4Linear.pack("", codes[:, ::2] | codes[:, 1::2] << 4, scales, scale), bias=bias, gains=(1.0, 1.0)
    )
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)[codes.int() % 8] * (
        1 - codes.int() // 8 * 2
    )
    return linear, values * scales.float().repeat_interleave(16, dim=1) * scale


def attention_case(
    op, decodes, chunks, *, span, page=64, dtype, cache_dtype, device, window=(0, 0), rotated=0
):
    """A step with decodes of the given lengths and `(cached, new)` chunks, over shuffled blocks."""
    sequences = [(length - 1, 1) for length in decodes] + list(chunks)
    sizes = [cdiv(cached + new, page) for cached, new in sequences]
    tables = np.cumsum([0, *sizes])
    blocks = np.random.default_rng(0).permutation(tables[-1])
    positions, slots, spans = [], [], []
    for index, (cached, new) in enumerate(sequences):
        first, places = len(positions), np.arange(cached, cached + new)
        if index >= len(decodes):
            spans += [(first + at, min(span, new - at), first, tables[index]) for at in range(0, new, span)]
        positions += places.tolist()
        slots += (blocks[tables[index] + places // page] * page + places % page).tolist()
    spans.sort(key=lambda span: -positions[span[0]])
    angles = torch.rand(max(positions) + 1, (rotated or op.head_dim) // 2, device=device) * 6.28

    def ints(values):
        return torch.tensor(np.array(values), dtype=torch.int32, device=device)

    state = AttentionState(
        cache=random_tensor((tables[-1], op.num_kv_heads, 2, page, op.head_dim), cache_dtype, device),
        window=torch.tensor(window),
        trees=ints([]).view(0, 2),
        rope=torch.cat([angles.cos(), angles.sin()], dim=1),
        positions=ints(positions),
        slots=ints(slots),
        blocks=ints(blocks),
        decodes=ints(tables[: len(decodes)]),
        spans=ints(spans).view(-1, 4),
        workspace=F.pad(torch.full((2**20 - ARRIVALS,), torch.nan, device=device), (0, ARRIVALS)),
        qk_norm=torch.rand(2, op.head_dim, device=device) + 0.5 if op.qk_norm_eps else None,
        sink_logits=2 * torch.randn(op.num_heads, device=device) if op.learned_sinks else None,
    )
    width = op.num_heads * op.query_width + (2 - op.k_as_v) * op.num_kv_heads * op.head_dim
    return random_tensor((len(positions), width), dtype, device), state


def spoil_what_is_not_kept(state):
    """NaN where a real KV cache holds any bits: after a chunk's keys, and in blocks behind its window."""
    (window, sinks), page = state.window.tolist(), state.cache.shape[3]
    tables = {table: int(state.positions[chunk]) for _, _, chunk, table in state.spans.tolist()}
    for table, cached in tables.items():
        state.cache[state.blocks[table + cached // page], :, :, cached % page :] = torch.nan
        for index in range(cached // page if window else 0):
            if sinks <= index * page <= cached + 1 - window - page:
                state.cache[state.blocks[table + index]] = torch.nan


def attention_errors(op, decodes, chunks, **options):
    """The kernels' error in each 16 rows, with a spoilt KV cache and a graph's padding spans."""
    qkv, state = attention_case(op, decodes, chunks, **options)
    spoil_what_is_not_kept(state)
    state = state._replace(spans=torch.cat([state.spans, torch.zeros_like(state.spans[:5])]))
    expected, got = poisoned_output(op, qkv.float()), poisoned_output(op, qkv)
    op.reference(expected, qkv, *state._replace(cache=state.cache.clone()))
    op.kernel(got, qkv, *state)
    return [relative_error(*pair) for pair in zip(got.split(16), expected.split(16), strict=True)]


def poisoned_output(op, qkv):
    width, dtype = op.output(qkv.shape[1], qkv.dtype)
    return torch.full((len(qkv), width), torch.nan, device=qkv.device).to(dtype)


def sampling_settings(params, vocab_size, device):
    def settings(row, p):
        filters = {
            "top_k": (p.top_k or 0) * ((p.top_k or 0) < vocab_size),
            "top_p": p.top_p or 1,
            "min_p": p.min_p,
        }
        sampling = Sampling(
            max_len=1, seeds=[], temperature=p.effective_temperature, logprobs=p.logprobs, **filters
        )
        return sampling.settings(2**63 + 977 * row)

    rows = np.stack([settings(row, p) for row, p in enumerate(params)])
    rows["position"] = np.arange(len(rows))
    return torch.from_numpy(rows.view(np.int32).reshape(-1, 8)).to(device)
