"""MXFP4: four-bit floats (e2m1), of which each 32 along a row share a power of two.

Checkpoints pair neighbouring codes in a byte. We regroup them so that the kernel widens them with few
instructions: a span of 128 inputs is 32 words of 16 bits, and nibble `r` of word `i` is input `32 * r + i`.
The span's four exponents are the bytes of one int32.

The kernel moves a code's bits into the bottom of a bfloat16's exponent, which gives its value times
2**-126, and needs one multiplication to scale it. So that this factor can't overflow, exponents are stored
relative to their row's largest, and that one is applied to the GEMM's result.
"""

import torch
import torch.nn.functional as F

RUN, SPAN = 32, 128
_LARGEST = 253
"""The stored exponent of a row's largest scale: 2**126, with the usual bias of 127."""
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack(blocks: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From a checkpoint's `[..., out, runs, 16]` and `[..., out, runs]` bytes.

    Returns the `[..., out, words]` codes, the `[..., out]` scales and the `[..., spans, out]` exponents.
    """
    padding = -exponents.shape[-1] % 4
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    runs = F.pad(codes, (0, 0, 0, padding)).unflatten(-2, (-1, 4)).unbind(-2)
    words = torch.stack([runs[0] | runs[1] << 4, runs[2] | runs[3] << 4], dim=-1).flatten(-3)
    largest = exponents.amax(dim=-1, keepdim=True).int()
    relative = (exponents - largest + _LARGEST).clamp_(min=0).to(torch.uint8)
    spans = F.pad(relative, (0, padding)).contiguous().view(torch.int32)
    return words.view(torch.int16), torch.exp2(largest.squeeze(-1) - 127.0), spans.mT.contiguous()


def unpack(words: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """The float32 `[..., out, in]` weights before their rows' scales, with zeros up to a whole span."""
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=words.device)
    runs = torch.arange(4, device=words.device)[:, None]
    codes = words.unflatten(-1, (-1, 1, RUN)) >> 4 * runs & 15
    powers = torch.exp2((exponents.mT[..., None, None] >> 8 * runs & 255) - float(_LARGEST))
    return (values[codes] * powers).flatten(-3)
