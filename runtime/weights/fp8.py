"""FP8 (e4m3) rounding, as every back end does it."""

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def quantize(x: torch.Tensor, scale: float) -> torch.Tensor:
    """The nearest FP8 value to `x / scale`, saturating."""
    return (x.float() * (1 / scale)).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    """`x * factor`, which costs nothing in an unquantized model, where every factor is 1."""
    return x if factor == 1 else x * factor


def narrow(x: torch.Tensor, scale: float | None, dtype: torch.dtype) -> torch.Tensor:
    """An activation as the next GEMM takes it: FP8 if that has an input scale, else `dtype`."""
    return quantize(x, scale) if scale else x.to(dtype)


_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float()


def widen(x: torch.Tensor) -> torch.Tensor:
    """Float32 values of a tensor. On a CPU, looking FP8 up is several times faster than converting it."""
    if x.dtype == FP8 and x.device.type == "cpu":
        return _VALUES.index_select(0, x.view(torch.uint8).flatten().int()).view(x.shape)
    return x.float()


def widen_weights(weight: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """`widen(weight) * scale`, but faster, for values that are known to be finite.

    The bits of a finite FP8 number, moved to their places in a float16, are that number over 256.
    """
    if weight.dtype != FP8:
        return weight.float() * scale
    bits = weight.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256 * scale)
