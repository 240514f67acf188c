"""All that follows a small step's forward pass, as one CUDA graph.

That is masks and biases, the draws, the acceptance of drafts, the next drafts, and the copies from and to the
host.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.executor.batch import Inputs, Shape
from llmctl.runtime.executor.copies import Mirror, pinned
from llmctl.runtime.executor.cuda_graphs import capture
from llmctl.runtime.executor.drafter import Drafter, accept
from llmctl.runtime.executor.sampler import mask, sample
from llmctl.runtime.host.collection import no_collection
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.sample_plan import EditedRows, MaskedRows, Proposal, SamplePlan

MOST_ROWS = 128
"""Up to here, rows that pad a step are drawn from at no cost. A larger step hides the host's time."""
MASKS_A_ROW = 2
"""A row that drafts follow has a second one."""
MOST_EDITS = 2048


class Kind(NamedTuple):
    """What a graph does besides the draws."""

    drafts: bool = False
    masks: bool = False
    edits: bool = False


class DrawGraphs:
    """A step has ended before the next is sampled, so all steps share the host's buffers."""

    def __init__(self, setup: Setup, inputs: Inputs, drafter: Drafter | None) -> None:
        self._inputs, self._drafter, device = inputs, drafter, setup.device
        self._logits: dict[Shape, torch.Tensor] = {}
        self._graphs: dict[tuple[Shape, Kind], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()  # The forward passes' pool holds the logits.
        drafts = setup.options.speculative_config
        width = Proposal.width(drafts.max_draft_len if drafts else 0)
        self._table = Mirror((MOST_ROWS, width), torch.int64, device)
        self._masked_rows = Mirror((MASKS_A_ROW * MOST_ROWS,), torch.int64, device)
        self._masks: torch.Tensor | None = None
        self._places = Mirror((MOST_EDITS,), torch.int64, device)
        self._amounts = Mirror((MOST_EDITS,), torch.float32, device)
        self._host_draws, self._host_lanes = (
            torch.zeros(each[:MOST_ROWS].shape, dtype=each.dtype, pin_memory=True)
            for each in (inputs.draws, inputs.lanes)
        )

    def add(self, shape: Shape, logits: torch.Tensor) -> None:
        """`logits` are where this shape's graph leaves them. The kernels must have run before.

        Graphs with masks or edits are captured only when a step needs them.
        """
        if shape.logits <= min(MOST_ROWS, len(self._inputs.draws)):
            self._logits[shape] = logits[: shape.logits]
            for kind in {Kind(), Kind(drafts=self._drafter is not None)}:
                self._capture(shape, kind)

    def serve(self, shape: Shape, plan: SamplePlan) -> bool:
        """Whether `replay` can carry out this plan."""
        return (
            shape in self._logits
            and not plan.scored
            and not (plan.masked and len(plan.masked.rows) > MASKS_A_ROW * shape.logits)
            and all(each.only_adds and len(each.places) <= MOST_EDITS for each in plan.edited)
        )

    def replay(
        self, shape: Shape, num_draws: int, plan: SamplePlan
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The draws and the lanes, on their way to the host."""
        if plan.proposal:
            self._table.fill(plan.proposal.table, 0, shape.logits)
        if plan.masked:
            self._load_masks(plan.masked)
        if plan.edited:
            self._load_edits(*plan.edited)
        kind = Kind(bool(plan.proposal), bool(plan.masked), bool(plan.edited))
        if (shape, kind) not in self._graphs:
            with no_collection():
                self._capture(shape, kind)
        self._graphs[shape, kind].replay()
        lanes = self._host_lanes[: len(plan.proposal.table)] if plan.proposal else None
        return self._host_draws[:num_draws], lanes

    @cached_property
    def _scores(self) -> torch.Tensor:
        """Edits are made in float32."""
        return torch.empty_like(max(self._logits.values(), key=len), dtype=torch.float32)

    def _load_masks(self, masked: MaskedRows) -> None:
        if self._masks is None:
            shape = MASKS_A_ROW * MOST_ROWS, masked.masks.shape[1]
            self._masks = self._inputs.draws.new_empty(shape)
        self._masked_rows.fill(masked.rows, -1)
        self._masks[: len(masked.rows)].copy_(pinned(masked.masks), non_blocking=True)

    def _load_edits(self, edited: EditedRows) -> None:
        vocab_size = self._scores.shape[1]
        owners, token_ids = np.divmod(edited.places, vocab_size)
        self._places.array[: len(owners)] = edited.rows[owners] * vocab_size + token_ids
        self._amounts.fill(edited.amounts, 0)  # So earlier steps' places do no harm.

    def _capture(self, shape: Shape, kind: Kind) -> None:
        logits, draws = self._logits[shape], self._inputs.draws[: shape.logits]
        with capture(self._pool) as graph:
            if kind.masks:
                assert self._masks is not None
                mask(logits, self._masked_rows.upload(MASKS_A_ROW * len(logits)), self._masks)
            if kind.edits:
                logits = self._scores[: len(logits)].copy_(logits)
                self._scores.view(-1).index_add_(0, self._places.upload(), self._amounts.upload())
            sample(logits, self._inputs.settings(shape), draws)
            if kind.drafts:
                assert self._drafter
                count = min(len(logits), len(self._host_lanes))
                proposal = Proposal(self._table.array[:count], [])
                accepted = accept(proposal, self._table.upload(count), draws, self._inputs.lanes)
                self._drafter.draft(accepted)
                self._host_lanes[:count].copy_(accepted.lanes, non_blocking=True)
            self._host_draws[: len(draws)].copy_(draws, non_blocking=True)
        self._graphs[shape, kind] = graph
