"""What a model is loaded for: its checkpoint, the device, and the run's limits and options."""

from dataclasses import dataclass

import torch

from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits


@dataclass(frozen=True)
class Setup:
    """All that is settled before a back end loads."""

    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    limits: Limits
    options: RuntimeConfig
    num_devices: int = 1
    """That the ranks run on. Those on one machine's CPU share it."""

    @property
    def num_ranks(self) -> int:
        return self.checkpoint.shard.size if self.checkpoint.shard else 1
