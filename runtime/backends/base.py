"""What the executor asks of a back end."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from llmctl.runtime.models.setup import Setup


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
