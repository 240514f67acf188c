"""The few numbers of rows that plans with a GEMM run at, for each of which TensorRT-RTX compiles kernels."""

from collections.abc import Iterator

import torch

from llmctl.runtime.artifact.program import Port, Program, SelectRows, Step
from llmctl.runtime.host.integers import cdiv

WHOLE_TILE = 128


def padded_rows(rows: int, max_rows: int) -> int:
    """The next of a few sizes: powers of two, and above 256 also the sizes half way between them."""
    size = 1 << (rows - 1).bit_length()
    if size > 256 and rows <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, max_rows)


def sizes_up_to(rows: int, max_rows: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < min(rows, max_rows):
        sizes.append(padded_rows(sizes[-1] + 1, max_rows))
    return sizes


def with_bounds(program: Program) -> Iterator[tuple[Step, bool, int]]:
    """Each step, whether it sees only the rows that get logits, and the most rows that it was built for."""
    sampled = False
    for step in program.steps:
        sampled = sampled or isinstance(step, SelectRows)
        yield step, sampled, (program.max_sampled_rows if sampled else None) or program.max_rows


def empty(port: Port, rows: int, device: torch.device) -> torch.Tensor:
    """It has room beyond its rows, so that our GEMMs can read it in whole tiles."""
    room = cdiv(rows, WHOLE_TILE) * WHOLE_TILE if port.dtype.startswith("float8") else rows
    return torch.empty((room, port.width), dtype=getattr(torch, port.dtype), device=device)[:rows]
