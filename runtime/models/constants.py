"""The tensors that plugins read and that no step changes."""

import torch

from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader

WORKSPACE_FLOATS = 2**20


def constant_state(setup: Setup) -> dict[str, torch.Tensor]:
    reader = WeightReader(setup.checkpoint, setup.dtype, setup.device)
    workspace = torch.zeros(WORKSPACE_FLOATS, device=setup.device)
    return {**reader.constants(setup.limits.max_seq_len), "workspace": workspace}
