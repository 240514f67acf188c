"""Random mixtures of experts, shared by the interpreter's tests, the GPU's, and the tuner."""

from typing import NamedTuple

import torch

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.plugins.experts import Experts
from llmctl.runtime.weights import mxfp4
from llmctl.runtime.weights.experts import Encoding, ExpertWeights
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.spans import to_words


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    limit: float = 0.0
    """A shape with gpt-oss's activation also has its biases."""


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "granite-1b": Shape(1024, 512, 32, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "qwen3.5-35b": Shape(2048, 512, 256, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, 7.0),
}
GPU_TOLERANCES = {
    Encoding.PLAIN: 5e-3,
    Encoding.MXFP4: 5e-3,
    Encoding.NVFP4: 5e-3,
    Encoding.INT4: 6e-3,
    Encoding.FP8_BLOCKS: 1e-2,
    Encoding.FP8_DYNAMIC: 1e-2,
    Encoding.FP8: 2e-2,
}
"""In bfloat16. Hopper sums FP8 with few bits, which tips some hidden values over to the next FP8 value.
Blocks move their sums to float32 after each 128 terms. INT4 weights are rounded as they are widened."""


def random_weights(encoding, size, dtype, device, *, biased=False, group_size=128):
    """`[experts, parts, out, in]` weights that keep their input's magnitude, and whose scales all differ."""
    experts, parts, width, depth = size

    def around(value, *shape):
        return (torch.rand(shape, device=device) + 0.5) * value

    def codes(std, dtype):
        weight = torch.empty(size, dtype=dtype, device=device)
        for some in weight.split(max(1, experts // 8)):
            some.copy_(torch.randn(some.shape, device=device) * std)
        return weight

    unit = depth**-0.5
    bias = torch.randn(size[:3], device=device) if biased else None
    if encoding == Encoding.PLAIN:
        return ExpertWeights(encoding, codes(unit, dtype), bias=bias)
    if encoding == Encoding.FP8:
        inputs = around(1 / 16, experts) if parts == 1 else torch.full((experts,), 1 / 32, device=device)
        return ExpertWeights(encoding, codes(32, FP8), around(unit / 32, *size[:3]), inputs, bias=bias)
    ones = torch.ones(experts, parts, cdiv(width, 128), cdiv(depth, 128), device=device)
    if encoding == Encoding.FP8_BLOCKS:
        return ExpertWeights(encoding, codes(32, FP8), block_scales=around(unit / 32, *ones.shape), bias=bias)
    if encoding == Encoding.FP8_DYNAMIC:
        return ExpertWeights(
            encoding, codes(32, FP8), around(unit / 32, *size[:3]), block_scales=ones, bias=bias
        )
    if encoding in (Encoding.NVFP4, Encoding.INT4):
        words = to_words(torch.randint(16, size, dtype=torch.uint8, device=device))
        spans = cdiv(depth, 128)
    if encoding == Encoding.NVFP4:  # These octets stand for 1/16 to 1.
        octets = torch.randint(200, 232, (experts, parts, spans, width, 8), dtype=torch.uint8, device=device)
        groups = octets.view(torch.int64)[..., 0]
        return ExpertWeights(encoding, words, around(unit / 1.5, *size[:3]), bias=bias, groups=groups)
    if encoding == Encoding.INT4:
        scales = around(unit / 5, experts, parts, spans * 128 // group_size, width)
        groups = torch.stack([scales, torch.randint_like(scales, 6, 10)], dim=-1).to(dtype)
        return ExpertWeights(encoding, words, bias=bias, groups=groups)
    blocks = torch.randint(256, (*size[:3], depth // 32, 16), dtype=torch.uint8, device=device)
    middle = 126 - depth.bit_length() // 2
    exponents = torch.randint(middle - 2, middle + 2, blocks.shape[:-1], dtype=torch.uint8, device=device)
    words, scales, spans = mxfp4.pack(blocks, exponents)
    return ExpertWeights(encoding, words, scales, exponents=spans, bias=bias)


def experts_case(shape, encoding, dtype, device, *, renormalize=True, **options):
    """The plugin, and the tensors that it takes."""
    hidden, intermediate, experts, top_k, limit = shape
    plugin = Experts(0, top_k, int(renormalize), int(encoding), int(bool(limit)), limit)
    router = (torch.randn(experts, hidden, device=device) * hidden**-0.5).to(dtype)
    bias = torch.randn(experts, device=device) / 16 if limit else None
    options["biased"] = bool(limit)
    gate_up = random_weights(encoding, (experts, 2, intermediate, hidden), dtype, device, **options)
    down = random_weights(encoding, (experts, 1, hidden, intermediate), dtype, device, **options)
    return plugin, list(plugin.named(router, bias, gate_up, down).values())


def routed_tokens(count, plugin, state, *, skewed=False):
    """Inputs whose choice of experts no rounding can change.

    Skewed ones all go to expert 1, and none of them to the first or the last expert.
    """
    router, bias, _, _ = plugin.weights(*state)
    x = torch.randn(2 * count + 8, router.shape[1], device=router.device)
    if skewed:
        x += 8 * (router[1] - router[0] - router[-1]).float()
    x = x.to(router.dtype)
    logits = torch.nn.functional.linear(x.float(), router.float(), bias).sort(descending=True).values
    return x[logits[:, plugin.top_k - 1] - logits[:, plugin.top_k] > 1e-3][:count]
