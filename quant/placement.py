"""Where the unquantized model lies while it is calibrated."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from llmctl.runtime.checkpoint.config import ModelConfig

logger = logging.getLogger(__name__)

FOR_WEIGHTS = 0.85
"""The share of a device's free memory that weights may take. The rest is for the passes."""


@dataclass(frozen=True)
class Spread:
    """A model that is too large for one device lies across the GPUs, then host memory, then the disk.

    Layers that are on no GPU are brought to the first one for each pass.
    """

    max_memory: dict[int | str, int]
    offload_folder: Path

    def arguments(self) -> dict[str, Any]:
        """For `from_pretrained`, which has accelerate make the device map."""
        return {
            "device_map": "auto",
            "max_memory": {**self.max_memory},
            "offload_folder": self.offload_folder,
        }


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def parameter_count(config: ModelConfig) -> int:
    return config.block_parameters + 2 * config.vocab_size * config.hidden_size


def working_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """On a CPU float32 is several times faster than 16 bits, so it is used wherever it fits."""
    if device.type == "cpu" and 6 * parameter_count(config) < free_bytes(device):
        return torch.float32
    return getattr(torch, config.half_dtype)


def spread_of(config: ModelConfig, dtype: torch.dtype, device: torch.device, scratch: Path) -> Spread | None:
    """None if the model fits the device."""
    size = parameter_count(config) * dtype.itemsize
    if size <= FOR_WEIGHTS * free_bytes(device):
        return None
    places: list[int | str] = [*range(torch.cuda.device_count() if device.type == "cuda" else 0), "cpu"]
    room = {place: int(FOR_WEIGHTS * free_bytes(torch.device(place))) for place in places}
    logger.info(
        "The model's %.1f GB don't fit one device, so its layers fill these in turn, and then the disk: %s",
        size / 1e9,
        ", ".join(f"{torch.device(place)} ({count / 1e9:.1f} GB)" for place, count in room.items()),
    )
    return Spread(room, scratch)
