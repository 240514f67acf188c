"""Filling the experts of a `transformers` model, which holds them otherwise than checkpoints store them."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.weights.expert_reading import ExpertReader
from llmctl.runtime.weights.tensors import Tensors

_FEED_FORWARD = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(?!shared_expert)(.+)")


def fill_experts(model: Any, checkpoint: Checkpoint, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Fills the routers and the experts, dequantized. Yields the parameters that are left to fill."""
    for name, parameter in model.requires_grad_(False).named_parameters():
        found = _FEED_FORWARD.fullmatch(name)
        if not found or not isinstance(checkpoint.config.layers[int(found[1])].feed_forward, ExpertsSpec):
            yield name, parameter
            continue
        reader = ExpertReader(checkpoint, tensors, int(found[1]), parameter.dtype)
        if found[2].startswith("experts."):
            weights = reader.down() if found[2].endswith("down_proj") else reader.gate_up()
            for expert, matrix in enumerate(parameter):
                matrix.copy_(weights.dense(expert)[:, : matrix.shape[1]])
        else:
            parameter.copy_(reader.router())
