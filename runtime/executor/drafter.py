"""What the runner asks of a drafter, and the acceptance of drafts that precedes its work."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from llmctl.runtime.scheduler.drafting import DRAWN
from llmctl.runtime.scheduler.memory_plan import MemoryPlan
from llmctl.runtime.scheduler.sample_plan import Proposal
from llmctl.runtime.scheduler.step import Step


class Accepted(NamedTuple):
    """A proposal whose lanes know their accepted drafts and the token after them."""

    proposal: Proposal
    table: torch.Tensor
    """The proposal's, on the device."""
    lanes: torch.Tensor


def accept(proposal: Proposal, table: torch.Tensor, draws: torch.Tensor, lanes: torch.Tensor) -> Accepted:
    """Fill the lanes from a step's draws."""
    lanes = lanes[: len(table)]
    if lanes.is_cuda:
        from llmctl.runtime.kernels import drafts

        drafts.accept(lanes, table, draws)
    else:
        accept_reference(lanes, table, draws)
    return Accepted(proposal, table, lanes)


def accept_reference(lanes: torch.Tensor, table: torch.Tensor, draws: torch.Tensor) -> None:
    """An accepted draft is the draw before it, so only draws are kept."""
    rows, tokens = table[:, Proposal.ROWS :].chunk(2, dim=1)
    drawn = draws[rows, 0]
    count = (drawn[:, :-1] == tokens[:, 1:]).cumprod(1).sum(1, keepdim=True)
    lanes[:, : DRAWN + drawn.shape[1]] = torch.cat([count, tokens[:, :1], drawn], dim=1)


class Drafter(ABC):
    """Its methods only enqueue work on the current stream."""

    weight_bytes = 0
    token_bytes = 0
    """Of its keys and values."""
    capturable = False
    """Whether `draft` depends only on the device's table, whose rows may be zeros, and it needs no draws."""

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """What it adds to the state of the model's steps."""
        return {}

    def rehearse(self) -> int:
        """Run the kernels that small proposals don't. Returns the bytes that `allocate` will need too."""
        return 0

    def allocate(self, plan: MemoryPlan) -> None:  # noqa: B027
        """The model's KV cache has been sized."""

    def follow(self, step: Step, state: Callable[[], dict[str, torch.Tensor]]) -> None:  # noqa: B027
        """See each of the model's steps, before its draws overwrite the tokens that it has read."""

    def feed(self, proposal: Proposal) -> None:  # noqa: B027
        """Read the proposal's feeds, before the step's draws."""

    def see_draws(self, draws: torch.Tensor) -> None:  # noqa: B027
        """See each step's draws, whether or not anything is drafted after them."""

    @abstractmethod
    def draft(self, accepted: Accepted) -> None:
        """Write each lane's new drafts after its last drawn token."""
