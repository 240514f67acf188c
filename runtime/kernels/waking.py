"""What Triton does once in a process, before its first kernel."""

import torch
import triton


@triton.jit
def _nothing():
    pass


def wake_triton(device: torch.device) -> None:
    """It hashes its own library, loads its driver and asks for its assembler."""
    with torch.cuda.device(device):
        _nothing.warmup(grid=(1,))
