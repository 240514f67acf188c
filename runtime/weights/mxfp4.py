"""MXFP4: four-bit floats (e2m1), of which each 32 along a row share a power of two.

The codes are held in spans, as spans.py describes. A span's four exponents are the bytes of one int32.

The kernel moves a code's bits into the bottom of a bfloat16's exponent, which gives its value times
2**-126, and needs one multiplication to scale it. So that this factor can't overflow, exponents are stored
relative to their row's largest, and that one is applied to the GEMM's result.
"""

import torch
import torch.nn.functional as F

from llmctl.runtime.weights.spans import RUN, SPAN, pairs_to_words

STRIP = 64
_LARGEST = 253
"""The stored exponent of a row's largest scale: 2**126, with the usual bias of 127."""


def pack(blocks: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From a checkpoint's `[..., out, runs, 16]` and `[..., out, runs]` bytes.

    Returns the `[..., out, words]` codes, the `[..., out]` scales and the `[..., spans, out]` exponents.
    """
    largest = exponents.amax(dim=-1, keepdim=True).int()
    relative = (exponents - largest + _LARGEST).clamp_(min=0).to(torch.uint8)
    spans = F.pad(relative, (0, -exponents.shape[-1] % 4)).contiguous().view(torch.int32)
    return pairs_to_words(blocks.flatten(-2)), torch.exp2(largest.squeeze(-1) - 127.0), spans.mT.contiguous()


def unpack(words: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """The float32 `[..., out, in]` weights before their rows' scales, with zeros up to a whole span.

    Like the kernel it moves bits, which is much faster than a table. In a float16 they are worth 2**-14.
    """
    runs = torch.arange(4, dtype=torch.int16, device=words.device)[:, None]
    bits = words.unflatten(-1, (-1, 1, RUN)) << 12 - 4 * runs
    bits.bitwise_right_shift_(3).bitwise_and_(-0x8000 | 0x0E00)  # The sign stays, and the magnitude moves.
    powers = torch.exp2((exponents.mT[..., None, None] >> 8 * runs & 255) - float(_LARGEST - 14))
    return bits.view(torch.float16).float().mul_(powers).flatten(-3)


def linear(x: torch.Tensor, words: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """`x` times `[parts, out, words]` codes, before their rows' scales, as `[rows, parts * out]`.

    A CPU is five times faster on strips that it widens inside its L2 cache.
    """
    size, x = words.shape[1] if x.is_cuda else STRIP, F.pad(x, (0, -x.shape[1] % SPAN))
    strips = map(unpack, words.split(size, dim=1), exponents.split(size, dim=2))
    return torch.cat([strip @ x.T for strip in strips], dim=1).flatten(0, 1).T
