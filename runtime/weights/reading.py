"""Reading a GEMM's weights from a checkpoint, in whichever format they are stored."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG
from llmctl.runtime.weights.formats import READERS
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors

logger = logging.getLogger(__name__)


def holds_matrix(tensors: Tensors, module: str) -> bool:
    """Under any format's name."""
    return any(f"{module}.{kind}" in tensors for kind in ("weight", "qweight", "weight_packed"))


def read_linear(
    checkpoint: Checkpoint,
    tensors: Tensors,
    name: str,
    parts: Sequence[Part],
    dtype: torch.dtype,
    *,
    biased: bool,
) -> Linear:
    """Stack the parts. Where a projection's columns are split, its bias goes with the first of them."""
    pieces = [_read_part(checkpoint, tensors, part, dtype) for part in parts]
    if not all(map(pieces[0].stacks_with, pieces[1:])):
        _warn_of_unlike_parts(checkpoint.folder, name.rpartition(".")[2])
        pieces = [Linear(piece.name, piece.dense(dtype)) for piece in pieces]
    linear = pieces[0].stacked(pieces) if len(pieces) > 1 else pieces[0]
    bias = None
    if biased and parts[0].columns.start == 0:
        biases = [tensors.read(f"{part.name}.bias", part.shape[:1], (part.rows,)).float() for part in parts]
        bias = torch.cat([part / gain for part, gain in zip(biases, linear.gains, strict=True)]).to(dtype)
    return replace(linear, name=name, bias=bias)


def _read_part(checkpoint: Checkpoint, tensors: Tensors, part: Part, dtype: torch.dtype) -> Linear:
    """A format may leave any projection unquantized."""
    storage = checkpoint.storage
    if storage and (quantized := READERS[storage.method](storage, tensors, part, dtype)):
        return quantized
    weight = tensors.read(f"{part.name}.weight", part.shape, (part.rows, part.columns))
    if weight.dtype == FP8 or not weight.is_floating_point():
        kind = "FP8" if weight.dtype == FP8 else "quantized"
        raise InputError(
            f"{checkpoint.folder}: {part.name} is {kind}, but its scales are missing, or no {QUANT_CONFIG} "
            "or quantization_config says so"
        )
    return Linear(part.name, weight.to(dtype))


@cache
def _warn_of_unlike_parts(folder: Path, gemm: str) -> None:
    logger.warning("%s: the parts of a %s GEMM are not quantized alike, so it runs unquantized", folder, gemm)
