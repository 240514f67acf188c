"""Launches the streaming GEMM."""

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.kernels.common import multiprocessors, new_rows, room_of
from llmctl.runtime.kernels.epilogue import Epilogue
from llmctl.runtime.kernels.launching import launch
from llmctl.runtime.kernels.read_ahead import ahead
from llmctl.runtime.kernels.shares import share_of
from llmctl.runtime.kernels.streaming_gemm import streaming_gemm_kernel
from llmctl.runtime.kernels.tuning.streaming import BAND, StreamTiles


def streaming_gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: tuple[float, ...],
    dtype: torch.dtype,
    tiles: StreamTiles,
    epilogue: Epilogue | None = None,
    gelu: bool = False,
    following: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `linear.linear`, except that a split depth gives the result in shares, for `shares.summed`."""
    (count, inputs), halves, slices = x.shape, len(scales), tiles.slices
    width, outputs = len(weight) // halves, tiles.columns // halves
    depth, step = inputs // slices, tiles.step // x.itemsize
    across, places = cdiv(width, outputs), multiprocessors(x.device) * tiles.resident
    share = share_of(depth, step, tiles.splits, places, across)
    if (splits := cdiv(depth, share)) > 1:
        out = x.new_empty((splits, count, width), dtype=torch.float32)
    else:
        out = new_rows(x, width, dtype)
    shape = [width // BAND, 2, BAND] if halves == 2 else [1, slices, width]
    block = [outputs // BAND, 2, BAND] if halves == 2 else [1, slices, outputs]
    strides = [BAND * inputs, width * inputs if halves == 2 else depth, inputs, 1]
    weights = _swizzled(weight, [*shape, depth], strides, [*block, step])
    rows = min(room_of(x), tiles.rows)
    source = _swizzled(x, [slices, rows, depth], [depth, inputs, 1], [slices, tiles.rows, step])
    grid = cdiv(across, cdiv(across, places)), splits
    launch(streaming_gemm_kernel, grid)(
        out, source, weights, *(epilogue or Epilogue()), count, scales[0], scales[-1],
        width, depth, share, tiles.release, *ahead(following, weight, tiles.ahead, grid),
        halves == 2, gelu, tiles.stages, num_warps=tiles.warps, launch_pdl=True,
    )  # fmt: skip
    return out


def _swizzled(
    tensor: torch.Tensor, shape: list[int], strides: list[int], block: list[int]
) -> TensorDescriptor:
    layout = NVMMASharedLayout(min(128, block[-1] * tensor.itemsize), 8 * tensor.itemsize, len(shape))
    return TensorDescriptor(tensor, shape, strides, block, layout)
