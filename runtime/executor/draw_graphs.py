"""All that follows a small step's forward pass, as one CUDA graph.

That is the draws, the acceptance of drafts, the next drafts, and the copies from and to the host.
"""

import torch

from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.cuda_graphs import capture
from llmctl.runtime.executor.drafter import Drafter, accept
from llmctl.runtime.executor.sampler import sample
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.sample_plan import Proposal

MOST_ROWS = 128
"""Up to here, rows that pad a step are drawn from at no cost. A larger step hides the host's time."""


class DrawGraphs:
    """A step has ended before the next is sampled, so all steps share the host's buffers."""

    def __init__(self, setup: Setup, inputs: Inputs, drafter: Drafter | None) -> None:
        self._inputs, self._drafter = inputs, drafter
        self._graphs: dict[tuple[Shape, bool], torch.cuda.CUDAGraph] = {}
        """By whether the step has a proposal."""
        self._pool = torch.cuda.graph_pool_handle()  # The forward passes' pool holds the logits.
        drafts = setup.options.speculative_config
        shape = MOST_ROWS, Proposal.width(drafts.max_draft_len if drafts else 0)
        self._table = torch.zeros(shape, dtype=torch.int64, device=setup.device)
        self._host_table, self._host_draws, self._host_lanes = (
            torch.zeros(each.shape, dtype=each.dtype, pin_memory=True)
            for each in (self._table, inputs.draws[:MOST_ROWS], inputs.lanes[:MOST_ROWS])
        )
        self._rows = self._host_table.numpy()

    def __contains__(self, shape: Shape) -> bool:
        return (shape, False) in self._graphs

    def capture(self, shape: Shape, logits: torch.Tensor) -> None:
        """`logits` are where this shape's graph leaves them. The kernels must have run before."""
        if shape.logits > min(MOST_ROWS, len(self._inputs.draws)):
            return
        draws, count = self._inputs.draws[: shape.logits], min(shape.logits, len(self._host_lanes))
        for drafter in dict.fromkeys((None, self._drafter)):
            with capture(self._pool) as self._graphs[shape, drafter is not None]:
                sample(logits[: shape.logits], self._inputs.settings(shape), draws)
                if drafter:
                    table = self._table[:count].copy_(self._host_table[:count], non_blocking=True)
                    accepted = accept(Proposal(self._rows[:count], []), table, draws, self._inputs.lanes)
                    drafter.draft(accepted)
                    self._host_lanes[:count].copy_(accepted.lanes, non_blocking=True)
                self._host_draws[: shape.logits].copy_(draws, non_blocking=True)

    def replay(
        self, shape: Shape, num_draws: int, proposal: Proposal | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The draws and the lanes, on their way to the host."""
        if not proposal:
            self._graphs[shape, False].replay()
            return self._host_draws[:num_draws], None
        count = len(proposal.table)
        self._rows[:count], self._rows[count : shape.logits] = proposal.table, 0
        self._graphs[shape, True].replay()
        return self._host_draws[:num_draws], self._host_lanes[:count]
