"""Filling the experts of a `transformers` model, which holds them otherwise than checkpoints store them."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from llmctl.runtime.checkpoint.blocks.clamped_experts import ClampedExpertsSpec
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.weights.expert_reading import ExpertReader
from llmctl.runtime.weights.interleaved_experts import InterleavedExpertReader
from llmctl.runtime.weights.tensors import Tensors

_FEED_FORWARD = re.compile(r"model\.layers\.(\d+)\.(?:\w+\.)?(experts\..+|(gate|router)\.(\w+\.)?weight)")


def fill_experts(model: Any, checkpoint: Checkpoint, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Fills the routers and the experts, dequantized. Yields the parameters that are left to fill."""
    for name, parameter in model.requires_grad_(False).named_parameters():
        found = _FEED_FORWARD.fullmatch(name)
        spec = found and checkpoint.config.layers[int(found[1])].feed_forward
        if not found or not isinstance(spec, ExpertsSpec):
            yield name, parameter
            continue
        interleaved = isinstance(spec, ClampedExpertsSpec)
        kind = InterleavedExpertReader if interleaved else ExpertReader
        reader = kind(checkpoint, tensors, int(found[1]), parameter.dtype)
        if name.endswith("bias"):
            parameter.copy_(tensors.read(name, tuple(parameter.shape)))
        elif found[2].startswith("experts."):
            weights = reader.down() if name.endswith("down_proj") else reader.gate_up()
            parts = 1 if name.endswith("down_proj") else 2
            # Both are views of the parameter as `[experts, parts, out, in]`.
            if interleaved:
                matrices = parameter.mT.unflatten(1, (-1, parts)).transpose(1, 2)
            else:
                matrices = parameter.unflatten(1, (parts, -1))
            for expert, matrix in enumerate(matrices):
                matrix.copy_(weights.dense(expert)[:, : matrix.shape[2]].unflatten(0, (parts, -1)))
        else:
            parameter.copy_(reader.router())
