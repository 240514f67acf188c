"""Copies between the host and the device that wait for neither."""

import numpy as np
import torch


class Mirror:
    """A tensor on a GPU, and an array in pinned memory from which a CUDA graph can fill it."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._host = torch.zeros(shape, dtype=dtype, pin_memory=True)
        self._device, self.array = torch.zeros(shape, dtype=dtype, device=device), self._host.numpy()

    def fill(self, values: np.ndarray, padding: int, end: int | None = None) -> None:
        self.array[: len(values)], self.array[len(values) : end] = values, padding

    def upload(self, end: int | None = None) -> torch.Tensor:
        return self._device[:end].copy_(self._host[:end], non_blocking=True)


def pinned(values: np.ndarray) -> torch.Tensor:
    """They are copied only if they lie elsewhere."""
    tensor = torch.from_numpy(values)
    if not tensor.is_pinned():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        np.copyto(tensor.numpy(), values)  # PyTorch would wake threads that then spin on every core.
    return tensor


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return pinned(values).to(device, non_blocking=True) if device.type == "cuda" else torch.from_numpy(values)


def staging_words(shape: tuple[int, int], device: torch.device) -> np.ndarray:
    """`to_device` reads these in place, so they must be kept as they are until it has."""
    return torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda").numpy()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """It is filled once the work launched so far has run."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)
