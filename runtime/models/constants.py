"""The tensors that plugins read and that no step changes."""

import torch

from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader

WORKSPACE_FLOATS = 2**20


def constant_state(setup: Setup) -> dict[str, torch.Tensor]:
    config, length = setup.checkpoint.config, setup.limits.max_seq_len
    tables = {rope: torch.from_numpy(rope.table(length)).to(setup.device) for rope in set(config.ropes)}
    return {
        **{f"rope.{layer}": tables[rope] for layer, rope in enumerate(config.ropes)},
        "workspace": torch.empty(WORKSPACE_FLOATS, device=setup.device),
        **(WeightReader(setup.checkpoint, setup.dtype, setup.device).constants() if config.qk_norm else {}),
    }
