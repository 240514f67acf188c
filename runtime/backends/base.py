"""What the executor asks of a back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint import Checkpoint
from llmctl.runtime.limits import Limits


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


class Backend(Protocol):
    name: str
    weight_bytes: int
    takes_adapters: bool

    def forward(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The `[len(sample_rows), vocabulary]` logits of one step, valid until the next call.

        `state` holds the int32 vectors `token_ids` and `sample_rows`, neither of them empty, and every
        tensor that a plugin names, except LoRA's in a step with no adapter. On a GPU the call only enqueues
        work on the current stream, and it can be captured in a CUDA graph once it has run with those shapes.
        """


BackendFactory = Callable[[Setup], Backend]
