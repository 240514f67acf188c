"""Reading the tensors of each quantized format. `runtime/checkpoint/formats` reads their configs."""

from collections.abc import Callable
from typing import Any

import torch

from llmctl.runtime.checkpoint.folder import Part
from llmctl.runtime.weights.formats import awq, compressed_tensors, fp8, gptq, modelopt
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.tensors import Tensors

READERS: dict[str, Callable[[Any, Tensors, Part, torch.dtype], Linear | None]] = {
    "modelopt": modelopt.read,
    "awq": awq.read,
    "gptq": gptq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "mxfp4": lambda *_: None,  # It holds only experts, which interleaved_experts.py reads.
}
"""By `Storage.method`. Each takes the `Storage` that its format declared, and returns the part's block of a
projection without the bias, or None if that projection is not quantized."""
