"""Copies between the host and the device that wait for neither."""

import numpy as np
import torch


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor
    if not tensor.is_pinned():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        np.copyto(tensor.numpy(), values)  # PyTorch would wake threads that then spin on every core.
    return tensor.to(device, non_blocking=True)


def staging_words(shape: tuple[int, int], device: torch.device) -> np.ndarray:
    """`to_device` reads these in place, so they must be kept as they are until it has."""
    return torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda").numpy()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """It is filled once the work launched so far has run."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)
