"""CUDA's streams and graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Quicker than `torch.cuda.stream`, which asks several times whether there is a GPU."""
    before = torch.cuda.current_stream(torch.cuda.current_device())
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


@contextmanager
def capture(pool: object) -> Iterator[torch.cuda.CUDAGraph]:
    """On the current stream. Unlike `torch.cuda.graph`, it neither waits for the GPU nor frees memory."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        yield graph
    finally:
        graph.capture_end()


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, not owned, so that all graphs' logits can share their pool's space.

    The pool lives as long as its graphs, and logits are read before another graph runs.
    """
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": (tensor.nbytes,),
        "typestr": "|u1",
        "version": 2,
    }
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw.view(tensor.dtype).view(tensor.shape)
