"""How 4-bit codes are held, so that a GPU widens them in registers.

A row is cut into spans of four runs of 32 inputs. A span is 32 words of 16 bits, and word `j` holds the code
`j` of each run, the first in its lowest bits. So one mask and one shift turn a tile of words into a tile of a
run's weights, with nothing moving between a GPU's threads. The last span is padded.
"""

import torch
import torch.nn.functional as F

RUN = 32
SPAN = 4 * RUN


def to_words(codes: torch.Tensor) -> torch.Tensor:
    """From uint8 `[..., in]` codes."""
    runs = F.pad(codes, (0, -codes.shape[-1] % SPAN)).unflatten(-1, (-1, 4, RUN)).unbind(-2)
    octets = torch.stack([runs[0] | runs[1] << 4, runs[2] | runs[3] << 4], dim=-1)
    return octets.flatten(-3).contiguous().view(torch.int16)


def pairs_to_words(pairs: torch.Tensor) -> torch.Tensor:
    """From bytes that hold two neighbours, the first in the low half. It is faster than through codes."""
    runs = F.pad(pairs, (0, -pairs.shape[-1] % (SPAN // 2))).unflatten(-1, (-1, 4, RUN // 2))
    both = runs.mT.flatten(-3).contiguous().view(torch.int32)  # Two words, whose nibbles alternate.
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        swapped = (both ^ both >> shift) & mask
        both ^= swapped ^ swapped << shift
    return both.view(torch.int16)


def to_codes(words: torch.Tensor) -> torch.Tensor:
    """The inverse, with the padding."""
    low, high = words.view(torch.uint8).unflatten(-1, (-1, RUN, 2)).unbind(-1)
    return torch.stack([low & 15, low >> 4, high & 15, high >> 4], dim=-2).flatten(-3)
