"""The device, and what it can do."""

import platform

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.config import ModelConfig


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"


def device_identity(device: torch.device) -> str:
    """The same in all processes that use this very device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else platform.node()


def resolve_dtype(name: str, config: ModelConfig, on_gpu: bool) -> torch.dtype:
    """The type that a recipe's `dtype` stands for. Most CPUs are far faster in float32."""
    return getattr(torch, name if name != "auto" else config.half_dtype if on_gpu else "float32")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if it is the cause of `error`. A CPU's allocator raises a plain RuntimeError."""
    if error is None:
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or is_out_of_memory(error.__cause__)


def require_fp8(device: torch.device) -> None:
    """Refuse a GPU without FP8 arithmetic. A CPU simulates it."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise InputError(
            f"FP8 needs compute capability 8.9, and the {device_name(device)} has "
            f"{capability[0]}.{capability[1]}; use a recipe without FP8, such as bf16.yaml"
        )
